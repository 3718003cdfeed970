from typing import Annotated, Any

import typer
from rich.text import Text

from tensorblame.cli import line_costs, options
from tensorblame.cli.listing import listing
from tensorblame.cli.output import BAD, NAME, count, plain, show
from tensorblame.client.analyzer import connect
from tensorblame.errors import InvalidError
from tensorblame.v1 import analyzer_pb2 as api

NAMES_SHOWN = 4


def annotate(
    file: options.File,
    tensors: Annotated[
        bool, typer.Option("--tensors", help="Name traced tensors, not ops.")
    ] = False,
    stack_top: Annotated[
        bool, typer.Option("--stack-top", help="Count an op only at its innermost line here.")
    ] = False,
    min_line: options.MinLine = 0,
    max_line: options.MaxLine = 0,
    max_names: Annotated[
        int | None, options.number(f"The most names to a line; 0 for all. Default: {NAMES_SHOWN}.")
    ] = None,
    all_lines: Annotated[bool, typer.Option("--all", help="Do not fold quiet stretches.")] = False,
    profile: Annotated[
        bool,
        typer.Option("--profile", help="Show the time that each line took."),
    ] = False,
    cost: Annotated[line_costs.Cost | None, typer.Option(help="Default: exec-time.")] = None,
    time_unit: options.Unit = None,
    node: options.NodePattern = "",
    op_type: options.OpTypePattern = "",
    device: options.DevicePattern = "",
    step: options.Steps = None,
    rank: options.Rank = None,
    host: options.Host = "",
    digest: options.Digest = "",
    run: options.Run = "",
    db: options.Db = None,
    server: options.Server = None,
    json: options.Json = False,
) -> None:
    """Show a file with the ops that each line made, their traces, and their NaNs and Infs.

    With --profile, show their time instead. The filters from --node to --rank need it.
    """
    fold = not (all_lines or max_line)
    where: dict[str, Any] = {
        "min_line": min_line,
        "max_line": max_line,
        "host": host,
        "digest": digest,
    }
    filters: dict[str, Any] = {
        "node": node,
        "op_type": op_type,
        "device": device,
        "step": step,
        "rank": rank,
    }
    if profile:
        _refuse(
            "does not go with --profile", tensors=tensors, stack_top=stack_top, max_names=max_names
        )
        with connect(server, db=db) as client:
            costs = client.annotate_profile(file, run=run, **where, **filters)
        same = {**filters, "time_unit": time_unit, "run": costs.run, "db": db, "server": server}
        show(
            costs,
            json,
            lambda costs: line_costs.draw(costs, cost or "exec-time", time_unit, fold, same),
        )
        return

    _refuse("needs --profile", cost=cost, time_unit=time_unit, **filters)
    if max_names is None:
        max_names = 0 if json else NAMES_SHOWN
    with connect(server, db=db) as client:
        reply = client.annotate(
            file, run=run, tensors=tensors, stack_top=stack_top, max_names=max_names, **where
        )
    show(reply, json, lambda reply: draw(reply, fold))


def draw(reply: api.AnnotateResponse, fold: bool) -> None:
    made = {line.number: line for line in reply.lines if line.nodes}
    listing(
        reply,
        [">ops", ">traces", ">non-finite"],
        {
            number: [count(line.nodes), count(line.traces), _health(line)]
            for number, line in made.items()
        },
        remarks={number: _names(line) for number, line in made.items() if line.names},
        fold=fold,
    )


def _refuse(complaint: str, **given: object) -> None:
    for name, value in given.items():
        if value is not False and value not in (None, ""):
            raise InvalidError(f"--{name.replace('_', '-')} {complaint}.")


def _health(line: api.AnnotatedLine) -> Text:
    if not line.measured_traces:
        return Text("-", "dim")
    kinds = {"NaN": line.nan_traces, "Inf": line.inf_traces}
    words = " ".join(f"{traces:,} {kind}" for kind, traces in kinds.items() if traces)
    return Text(words, BAD) if words else count(line.non_finite_traces, BAD)


def _names(line: api.AnnotatedLine) -> Text:
    more = f" and {line.more_names:,} more" if line.more_names else ""
    return Text.assemble(plain(", ".join(line.names), NAME), (more, "dim"))
