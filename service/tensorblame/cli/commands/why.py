from typing import Annotated

import typer

from tensorblame.cli import options, why_report
from tensorblame.cli.output import show
from tensorblame.client.analyzer import connect
from tensorblame.v1 import blame_pb2 as api

# 1 and 2 are taken, by an error and by wrong usage.
_DAMAGED, _NOT_OBSERVED = 3, 4


def why(
    check: Annotated[
        bool,
        typer.Option(
            "--check",
            help=f"Exit with {_DAMAGED} on damage, and {_NOT_OBSERVED} if too little was seen.",
        ),
    ] = False,
    run: options.Run = "",
    db: options.Db = None,
    server: options.Server = None,
    json: options.Json = False,
) -> None:
    """Name the line that made the NaN or Inf that reached a loss, a gradient or a weight."""
    with connect(server, db=db) as client:
        reply = client.why(run=run)
    show(reply, json, why_report.draw)
    if check and reply.HasField("damage"):
        raise typer.Exit(_DAMAGED)
    if check and reply.verdict == api.VERDICT_NOT_OBSERVED:
        raise typer.Exit(_NOT_OBSERVED)
