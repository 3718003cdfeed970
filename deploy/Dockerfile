# The server and the commands, with no framework. Build from the repository's root.
ARG PYTHON=python:3.12.11-slim-bookworm

FROM ${PYTHON} AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/tensorblame && /opt/tensorblame/bin/pip install --no-cache-dir ".[parquet]"

FROM ${PYTHON}
RUN useradd --uid 10001 --create-home tensorblame
COPY --from=build /opt/tensorblame /opt/tensorblame
ENV PATH=/opt/tensorblame/bin:$PATH
USER 10001
WORKDIR /home/tensorblame
EXPOSE 6116 6117
ENTRYPOINT ["tensorblame"]
CMD ["serve", "--listen", "0.0.0.0:6116"]
