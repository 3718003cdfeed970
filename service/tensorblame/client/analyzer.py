"""The analyst's side. Each method returns the reply of its RPC, with all pages joined."""

from tensorblame.client.base import file_query
from tensorblame.client.endpoint import Endpoint
from tensorblame.client.inspection import InspectingClient
from tensorblame.v1 import analyzer_pb2 as api


def connect(server: str | None = None, *, db: str | None = None) -> "Client":
    """A client of `server` (HOST:PORT) or of the database `db` (a URL).

    With neither, it follows TENSORBLAME_SERVER, then TENSORBLAME_DB, then the embedded default.
    """
    return Client(Endpoint(db, server))


class Client(InspectingClient):
    """Made by `connect`. An empty `run` means the newest; analyzer.proto explains the rest."""

    def runs(self) -> api.ListRunsResponse:
        """The stored runs, newest first."""
        return self._all_pages(self._stub.ListRuns, api.ListRunsRequest(), "runs")

    def sources(self, *, run: str = "", path: str = "", node: str = "") -> api.ListSourcesResponse:
        """A run's files and what each made. `path` and `node` are patterns."""
        request = api.ListSourcesRequest(run=run, path_pattern=path, node_pattern=node)
        return self._all_pages(self._stub.ListSources, request, "files")

    def annotate(
        self,
        file: str,
        *,
        run: str = "",
        tensors: bool = False,
        stack_top: bool = False,
        min_line: int = 0,
        max_line: int = 0,
        max_names: int = 0,
        host: str = "",
        digest: str = "",
    ) -> api.AnnotateResponse:
        """A file's lines, each with the nodes or traced tensors that it made."""
        request = api.AnnotateRequest(
            run=run,
            file=file_query(file, host, digest),
            tensors=tensors,
            stack_top=stack_top,
            min_line=min_line,
            max_line=max_line,
            max_names=max_names,
        )
        return self._all_pages(self._stub.Annotate, request, "lines")

    def source(
        self,
        file: str,
        *,
        run: str = "",
        min_line: int = 0,
        max_line: int = 0,
        host: str = "",
        digest: str = "",
    ) -> api.GetSourceResponse:
        """A file's text as it was when the run read it."""
        request = api.GetSourceRequest(
            run=run, file=file_query(file, host, digest), min_line=min_line, max_line=max_line
        )
        return self._all_pages(self._stub.GetSource, request, "lines")
