from typing import Annotated

import typer
from rich.text import Text

from tensorblame.cli import options
from tensorblame.cli.highlight import highlighted
from tensorblame.cli.output import BAD, NAME, count, out, plain, show, table
from tensorblame.client.analyzer import connect
from tensorblame.text import plural
from tensorblame.v1 import analyzer_pb2 as api

NAMES_SHOWN = 4
_CONTEXT_LINES = 2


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
    host: options.Host = "",
    digest: options.Digest = "",
    run: options.Run = "",
    db: options.Db = None,
    server: options.Server = None,
    json: options.Json = False,
) -> None:
    """Show a file with the ops that each line made, their traces, and their NaNs and Infs."""
    if max_names is None:
        max_names = 0 if json else NAMES_SHOWN
    with connect(server, db=db) as client:
        reply = client.annotate(
            file,
            run=run,
            tensors=tensors,
            stack_top=stack_top,
            min_line=min_line,
            max_line=max_line,
            max_names=max_names,
            host=host,
            digest=digest,
        )
    show(reply, json, lambda reply: draw(reply, fold=not (all_lines or max_line)))


def draw(reply: api.AnnotateResponse, fold: bool) -> None:
    lines = {line.number: line for line in reply.lines}
    shown = _worth_showing(lines) if fold else set(lines)
    source = highlighted({number: line.text for number, line in lines.items()}, sorted(shown))
    blank = [Text()] * 4
    rows, folded = [], 0
    for number, line in lines.items():
        if number not in shown:
            folded += 1
            if number + 1 in shown or number + 1 not in lines:
                rows.append([*blank, Text(f"... {plural(folded, 'quiet line')}", "dim")])
                folded = 0
            continue
        counts = [count(line.nodes), count(line.traces), _health(line)] if line.nodes else blank[:3]
        rows.append([*counts, Text(str(number), "" if line.nodes else "dim"), source[number]])
        if line.names:
            rows.append([*blank, _names(line)])
    out.print(Text.assemble(plain(reply.path, "bold"), plain(f"  in run {reply.run}", "dim")))
    table([">ops", ">traces", ">non-finite", ">line", ""], rows)


def _worth_showing(lines: dict[int, api.AnnotatedLine]) -> set[int]:
    reach = range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)
    near = {number + step for number, line in lines.items() if line.nodes for step in reach}
    # A fold of one line would hide nothing.
    lone = {number for number in lines if {number - 1, number + 1} <= near}
    return (near | lone) & lines.keys()


def _health(line: api.AnnotatedLine) -> Text:
    if not line.measured_traces:
        return Text("-", "dim")
    kinds = {"NaN": line.nan_traces, "Inf": line.inf_traces}
    words = " ".join(f"{traces:,} {kind}" for kind, traces in kinds.items() if traces)
    return Text(words, BAD) if words else count(line.non_finite_traces, BAD)


def _names(line: api.AnnotatedLine) -> Text:
    text = line.text.expandtabs(4)
    indent = " " * (len(text) - len(text.lstrip()))
    more = f" and {line.more_names:,} more" if line.more_names else ""
    return Text.assemble(indent, ("└ ", "dim"), plain(", ".join(line.names), NAME), (more, "dim"))
