# PostgreSQL, its migration, and a server on 127.0.0.1:6116. See docs/operations.md.
name: tensorblame

x-tensorblame: &tensorblame
  build:
    context: .
    dockerfile: deploy/Dockerfile
  environment:
    TENSORBLAME_DB: postgresql://tensorblame@postgres/tensorblame
    # Apart from the URL, in which it would need escaping.
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD, in the environment or in .env}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  postgres:
    image: postgres:17.6-bookworm
    user: postgres
    environment:
      POSTGRES_USER: tensorblame
      POSTGRES_PASSWORD: *password
    ports: ["127.0.0.1:${POSTGRES_PORT:-5432}:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the temporary server of the first start listens on a socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tensorblame]
      interval: 2s
      timeout: 3s
      retries: 30
    restart: unless-stopped

  migrate:
    <<: *tensorblame
    command: [db, upgrade]
    depends_on:
      postgres:
        condition: service_healthy

  server:
    <<: *tensorblame
    command: [serve, --listen, "0.0.0.0:6116"]
    # Loopback, since the server has no authentication.
    ports: ["127.0.0.1:${TENSORBLAME_PORT:-6116}:6116"]
    depends_on:
      migrate:
        condition: service_completed_successfully
    healthcheck:
      # A real query, so that it covers the database too.
      test: [CMD, tensorblame, runs, --server, "127.0.0.1:6116"]
      interval: 15s
      timeout: 10s
      start_period: 20s
    # The server gives calls in progress 10 seconds.
    stop_grace_period: 15s
    restart: unless-stopped

volumes:
  postgres:
