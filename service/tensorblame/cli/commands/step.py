import sys
from typing import Annotated

import typer

from tensorblame.cli import options, stepper
from tensorblame.cli.output import show
from tensorblame.client.analyzer import connect


def step(
    step: Annotated[
        int | None,
        typer.Argument(
            parser=options.whole_number(),
            metavar="STEP",
            help="Default: the first with an op to stop at.",
        ),
    ] = None,
    to: Annotated[
        str, typer.Option(metavar="NAME", help="Stop only at this tensor.", show_default=False)
    ] = "",
    non_finite: Annotated[
        bool, typer.Option("--non-finite", help="Stop only at a NaN or an Inf.")
    ] = False,
    start: Annotated[int, options.number("Move on from the op at this position.", "--from")] = 0,
    backward: Annotated[bool, typer.Option("--backward", help="Walk toward the start.")] = False,
    count: Annotated[int, options.number("How many stops to show. Default: 1.")] = 1,
    interactive: Annotated[
        bool | None,
        typer.Option(help="Then read moves from the keyboard. Default: in a terminal."),
    ] = None,
    rank: options.Rank = None,
    id: options.Id = 0,
    run: options.Run = "",
    db: options.Db = None,
    server: options.Server = None,
    json: options.Json = False,
) -> None:
    """Walk a recorded step op by op, forward and back."""
    if interactive is None:
        interactive = sys.stdin.isatty() and sys.stdout.isatty()
    with connect(server, db=db) as client:
        reply = client.step(
            step,
            run=run,
            rank=rank,
            start=start,
            backward=backward,
            to=to,
            id=id,
            non_finite=non_finite,
            count=count,
        )
        show(reply, json, stepper.draw)
        if interactive and not json:
            stepper.Stepper(client, reply).converse()
