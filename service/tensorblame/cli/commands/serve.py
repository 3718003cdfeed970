import logging
from typing import Annotated

import typer

from tensorblame.cli import options
from tensorblame.cli.output import out, plain
from tensorblame.cli.signals import stop_requests


def serve(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Port 0 takes any free one.")
    ] = "127.0.0.1:6116",
    db: options.Db = None,
) -> None:
    """Serve the writer and analyzer services over gRPC."""
    from tensorblame.server.app import Server
    from tensorblame.store.schema import open_database

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    database = open_database(db)
    with stop_requests() as stop:
        server = Server(database, listen)
        out.print(plain(f"Serving {database} on {server.address}"))
        stop.wait()
    server.stop()
    database.close()
