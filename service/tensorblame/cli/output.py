"""Prints answers. Users' text reaches the terminal only as `plain` text, never as markup."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from rich.console import Console
from rich.text import Text

from tensorblame.text import printable

Reply = TypeVar("Reply", bound=Message)

BAD = "bold magenta"
NAME = "cyan"

out = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
err = Console(highlight=False, markup=False, emoji=False, soft_wrap=True, stderr=True)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def count(number: int, style: str = "") -> Text:
    return Text(f"{number:,}", style if number else "dim")


def show(reply: Reply, as_json: bool, draw: Callable[[Reply], None]) -> None:
    if as_json:
        fields = MessageToDict(
            reply, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
        )
        sys.stdout.write(json.dumps(fields, indent=2) + "\n")
    else:
        draw(reply)
        notes(getattr(reply, "notes", ()))


def notes(sentences: Iterable[str], label: str = "note") -> None:
    for sentence in sentences:
        err.print(Text.assemble((f"{label}: ", "bold yellow"), plain(sentence)))


def table(headings: Sequence[str], rows: Iterable[Sequence[Text]]) -> None:
    """A line to a row, never wrapped or cut, so that a path can be copied and a row can be grepped.

    A heading that starts with ">" is aligned right.
    """
    lines = [[Text(heading.lstrip(">"), "bold") for heading in headings], *rows]
    if len(lines) == 1:
        return
    widths = [max(cell.cell_len for cell in column) for column in zip(*lines, strict=True)]
    for cells in lines:
        line = Text()
        for heading, width, cell in zip(headings, widths, cells, strict=True):
            padding = " " * (width - cell.cell_len)
            line.append(
                Text.assemble(*((padding, cell) if heading[:1] == ">" else (cell, padding)), "  ")
            )
        line.rstrip()
        out.print(line)
