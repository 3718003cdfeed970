"""A source file with figures in its margin."""

from collections.abc import Collection, Mapping, Sequence

from rich.text import Text

from tensorblame.cli.highlight import highlighted
from tensorblame.cli.output import out, plain, table
from tensorblame.text import plural
from tensorblame.v1 import analyzer_pb2 as api

_CONTEXT_LINES = 2


def listing(
    reply: api.AnnotateResponse | api.AnnotateProfileResponse,
    headings: Sequence[str],
    margins: Mapping[int, Sequence[Text]],
    remarks: Mapping[int, Text],
    fold: bool,
) -> None:
    """A line's margin goes beside it, and its remark below. `fold` hides lines far from any."""
    lines = {line.number: line.text for line in reply.lines}
    shown = _worth_showing(lines, margins) if fold else set(lines)
    source = highlighted(lines, sorted(shown))
    blank = [Text()] * len(headings)
    rows, folded = [], 0
    for number, text in lines.items():
        if number not in shown:
            folded += 1
            if number + 1 in shown or number + 1 not in lines:
                rows.append([*blank, Text(), Text(f"... {plural(folded, 'quiet line')}", "dim")])
                folded = 0
            continue
        label = Text(str(number), "" if number in margins else "dim")
        rows.append([*margins.get(number, blank), label, source[number]])
        if number in remarks:
            indent = " " * (len(wide := text.expandtabs(4)) - len(wide.lstrip()))
            rows.append([*blank, Text(), Text.assemble(indent, ("└ ", "dim"), remarks[number])])
    out.print(Text.assemble(plain(reply.path, "bold"), plain(f"  in run {reply.run}", "dim")))
    table([*headings, ">line", ""], rows)


def _worth_showing(numbers: Collection[int], marked: Collection[int]) -> set[int]:
    reach = range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)
    near = {number + step for number in marked for step in reach}
    # A fold of one line would hide nothing.
    lone = {number for number in numbers if {number - 1, number + 1} <= near}
    return (near | lone).intersection(numbers)
