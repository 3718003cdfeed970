"""The options that commands share."""

from typing import Annotated

import typer

_WHERE = "Where the runs are"
_INT32_MAX = 2**31 - 1

Db = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        help="An SQLite or PostgreSQL URL. Default: TENSORBLAME_DB, or the embedded database.",
        rich_help_panel=_WHERE,
    ),
]
Server = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="A running server. Default: TENSORBLAME_SERVER.",
        rich_help_panel=_WHERE,
    ),
]
Run = Annotated[
    str, typer.Option(metavar="NAME", help="Default: the latest run.", show_default=False)
]
Json = Annotated[bool, typer.Option("--json", help="Print the gRPC reply as JSON.")]

File = Annotated[str, typer.Argument(help="A recorded path, or an unambiguous tail of one.")]
Host = Annotated[
    str,
    typer.Option(help="If the path has several texts: the one on this host.", show_default=False),
]
Digest = Annotated[
    str, typer.Option(help="Or the one whose SHA-256 starts with this.", show_default=False)
]


def number(help: str) -> typer.models.OptionInfo:
    """An option that fits the protocol's 32-bit fields."""
    option: typer.models.OptionInfo = typer.Option(
        metavar="N", min=0, max=_INT32_MAX, help=help, show_default=False
    )
    return option


MinLine = Annotated[int, number("The first line.")]
MaxLine = Annotated[int, number("The line before which to stop.")]
