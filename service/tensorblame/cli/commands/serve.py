import contextlib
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
    tfdbg: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT",
            help="Also take tfdbg v1's grpc:// streams here. Anyone who reaches it can write.",
            show_default=False,
        ),
    ] = "",
    db: options.Db = None,
) -> None:
    """Serve the writer and analyzer services over gRPC."""
    from tensorblame.server.app import Server
    from tensorblame.server.tfdbg_listener import TfdbgListener
    from tensorblame.store.schema import open_database

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    with stop_requests() as stop, contextlib.ExitStack() as running:
        database = running.enter_context(contextlib.closing(open_database(db)))
        server = Server(database, listen)
        running.callback(server.stop)
        out.print(plain(f"Serving {database} on {server.address}"))
        if tfdbg:
            listener = TfdbgListener(database, tfdbg)
            running.callback(listener.stop)
            out.print(plain(f"Taking tfdbg v1 streams at grpc://{listener.address}"))
        stop.wait()
