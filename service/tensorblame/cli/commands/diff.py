from typing import Annotated

import typer

from tensorblame.cli import options
from tensorblame.cli.blame_report import draw_diff
from tensorblame.cli.output import show
from tensorblame.client.analyzer import connect


def diff(
    left: Annotated[
        str, typer.Argument(help="A run. Default: the latest.", show_default=False)
    ] = "",
    right: Annotated[
        str,
        typer.Argument(help="Default: the latest run or, with --ranks, LEFT.", show_default=False),
    ] = "",
    ranks: Annotated[
        tuple[int, int] | None,
        typer.Option(metavar="A B", min=0, max=2**31 - 1, help="Default: each with its like."),
    ] = None,
    rtol: Annotated[float | None, typer.Option(help="Relative tolerance. Default: 1e-4.")] = None,
    atol: Annotated[float | None, typer.Option(help="Absolute tolerance. Default: 1e-8.")] = None,
    run: options.Run = "",
    db: options.Db = None,
    server: options.Server = None,
    json: options.Json = False,
) -> None:
    """Show how the source of two runs or ranks differs, and the first op whose figures do."""
    with connect(server, db=db) as client:
        reply = client.diff(left or run, right, ranks=ranks, rtol=rtol, atol=atol)
    show(reply, json, draw_diff)
