from collections.abc import Iterator, Sequence
from typing import Annotated

import typer
from rich.text import Text

from tensorblame.cli import options
from tensorblame.cli.output import BAD, NAME, lines, plain, show
from tensorblame.client.analyzer import connect
from tensorblame.v1 import graph_pb2 as api

# A deeper tree starts again at the margin, or its size would grow with the square of its depth.
_WIDEST = 24

Depth = Annotated[
    int | None, options.number("The most levels; 0 for all. Default: 1.", "--depth", "-d")
]
Recursive = Annotated[bool, typer.Option("--recursive", "-r", help="All levels, or to --depth.")]
Control = Annotated[bool, typer.Option("--control", "-c", help="Follow control edges too.")]
OpTypes = Annotated[bool, typer.Option("--op-types", "-t", help="Show each node's op type.")]


def inputs(
    name: options.Name,
    depth: Depth = None,
    recursive: Recursive = False,
    control: Control = False,
    op_types: OpTypes = False,
    id: options.Id = 0,
    run: options.Run = "",
    db: options.Db = None,
    server: options.Server = None,
    json: options.Json = False,
) -> None:
    """Show the tree of what a node reads. Alias: li."""
    with connect(server, db=db) as client:
        reply = client.inputs(name, run=run, id=id, depth=_depth(depth, recursive), control=control)
    show(reply, json, lambda reply: lines(_tree(reply, op_types, slots=True)))


def outputs(
    name: options.Name,
    depth: Depth = None,
    recursive: Recursive = False,
    control: Control = False,
    op_types: OpTypes = False,
    id: options.Id = 0,
    run: options.Run = "",
    db: options.Db = None,
    server: options.Server = None,
    json: options.Json = False,
) -> None:
    """Show the tree of what reads a node. Alias: lo."""
    with connect(server, db=db) as client:
        reply = client.outputs(
            name, run=run, id=id, depth=_depth(depth, recursive), control=control
        )
    show(reply, json, lambda reply: lines(_tree(reply, op_types, slots=False)))


def _depth(depth: int | None, recursive: bool) -> int:
    return depth if depth is not None else 0 if recursive else 1


def _tree(reply: api.WalkGraphResponse, op_types: bool, slots: bool) -> Iterator[Text]:
    root = reply.root
    yield Text.assemble(plain(root.name, f"bold {NAME}"), plain(f"  {root.op_type}" * op_types))
    guides: list[str] = []
    for branch, is_last in zip(reply.branches, _are_last(reply.branches), strict=True):
        guides[branch.depth - 1 :] = ["   " if is_last else "│  "]
        hidden = (branch.depth - 1) // _WIDEST * _WIDEST
        margin = (f"[+{hidden}] " if hidden else "") + "".join(guides[hidden:-1])
        yield Text.assemble(
            (margin + ("└─ " if is_last else "├─ "), "dim"), _label(branch, op_types, slots)
        )


def _are_last(branches: Sequence[api.Branch]) -> list[bool]:
    """For each branch, whether no sibling follows it."""
    open_depths: list[int] = []
    found = []
    for branch in reversed(branches):
        while open_depths and open_depths[-1] > branch.depth:
            open_depths.pop()
        found.append(open_depths[-1:] != [branch.depth])
        open_depths.append(branch.depth)
    return found[::-1]


def _label(branch: api.Branch, op_types: bool, slots: bool) -> Text:
    other = branch.neighbor
    if not other.name:
        return Text("not recorded", "dim")
    parts = [
        plain(f"{other.name}:{other.slot}" if slots and other.slot else other.name, NAME),
        plain(other.op_type if op_types else ""),
        Text("(control)" if other.control else "", "yellow"),
        Text(f"{branch.non_finite_traces:,} non-finite" if branch.non_finite_traces else "", BAD),
        Text("(shown elsewhere)" if branch.repeated else "..." if branch.cut else "", "dim"),
    ]
    return Text("  ").join(filter(None, parts))
