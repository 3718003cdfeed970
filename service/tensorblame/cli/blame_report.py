"""Draws the answers of `why` and `diff`."""

import math
from collections.abc import Iterable, Sequence

from rich.text import Text

from tensorblame.cli.figures import figure, health, layout, place
from tensorblame.cli.highlight import highlighted
from tensorblame.cli.output import BAD, NAME, lines, plain
from tensorblame.client.words import extent, word_of
from tensorblame.text import plural
from tensorblame.v1 import blame_pb2 as api
from tensorblame.v1 import events_pb2 as events
from tensorblame.v1.tensors_pb2 import TraceSummary

_VERDICT_STYLES = {
    api.VERDICT_HEALTHY: "bold reverse green",
    api.VERDICT_HARMLESS: "bold reverse cyan",
    api.VERDICT_FOUND: "bold reverse magenta",
    api.VERDICT_NOT_OBSERVED: "bold reverse yellow",
}
_LEVELS = "▁▂▃▄▅▆▇█"
_LABEL_WIDTH = 10
_HOPS_SHOWN, _HARMLESS_SHOWN, _INPUTS_SHOWN, _CODE_WIDTH = 8, 4, 6, 60


def draw_why(reply: api.WhyResponse) -> None:
    word = word_of(reply, "verdict").replace("-", " ").upper()
    lines([Text.assemble((f" {word} ", _VERDICT_STYLES[reply.verdict]), " ", plain(reply.summary))])
    if reply.HasField("origin"):
        _site(reply.origin)
        inputs = [_trace(each) for each in reply.inputs]
        _section("inputs", _capped(inputs, _INPUTS_SHOWN, "input"))
        _section("output", [_trace(reply.origin.output)])
    if reply.HasField("cause"):
        _section("cause", [plain(reply.cause.explanation, "bold")])
        _section("remedy", [plain(reply.cause.remedy)])
    if reply.HasField("mask"):
        _section("mask", [_line_of(reply.mask)])
    if len(reply.path) > 1:
        _section("path", _path(reply.path))
    _section("lead-up", _columns(map(_sparkline, reply.lead_up)))
    if reply.HasField("growth"):
        began = Text(f"began in step {reply.growth.step}, at ")
        _section("growth", [Text.assemble(began, _line_of(reply.growth))])
    harmless = [
        Text.assemble(
            _code(each.site.path, each.site.line, each.text), plain(f"  {each.reason}", "dim")
        )
        for each in reply.harmless
    ]
    _section("harmless", _capped(harmless, _HARMLESS_SHOWN, "place"))


def draw_diff(reply: api.DiffResponse) -> None:
    lines([plain(reply.summary, "bold")])
    if reply.HasField("parting"):
        _site(reply.parting.left)
        for label, side, site in (
            ("left", reply.left, reply.parting.left),
            ("right", reply.right, reply.parting.right),
        ):
            who = plain(f"  {side.run}, rank {site.rank}", "dim")
            _section(label, [Text.assemble(_trace(site.output), who)])
        _section("differ", [Text(", ".join(reply.parting.figures))])
    for change in reply.source_changes:
        if change.left_path and change.right_path:
            styles = {"-": "yellow", "+": "cyan", "@": "dim"}
            body = [plain(line, styles.get(line[:1], "")) for line in change.lines]
            _section("changed", [plain(change.right_path, "bold"), *body])
        else:
            holder = "left" if change.left_path else "right"
            _section("only", [plain(f"{holder}: {change.left_path or change.right_path}")])


def _site(site: api.Site) -> None:
    op = (
        f"{site.op_type}, in the gradient of {site.forward_op_type}"
        if site.forward_op_type
        else site.op_type
    )
    facts = [
        f"step {site.step}" if site.step >= 0 else "",
        f"rank {site.rank}",
        word_of(site, "phase"),
        op,
        site.module,
    ]
    source = {line.number: line.text for line in site.context}
    code = highlighted(source, source)
    lines([Text(), plain(" · ".join(filter(None, facts))), plain(f"{site.path}:{site.line}", NAME)])
    lines(
        Text.assemble(
            (
                f"{'>' if number == site.line else ' '}{number:6}  ",
                BAD if number == site.line else "dim",
            ),
            text,
        )
        for number, text in code.items()
    )
    lines([Text()])
    if len(site.stack) > 1:
        _section("stack", map(_frame, site.stack))


def _frame(folded: api.FoldedFrame) -> Text:
    frame = folded.frame
    text = Text.assemble(place(frame.path, frame.line), plain(f" in {frame.function}"))
    if folded.folded:
        text.append(f", and {plural(folded.folded, 'more library frame')}")
    text.stylize("dim" if frame.is_library else "")
    return text


def _trace(trace: TraceSummary) -> Text:
    if not trace.name:
        return Text("not traced", "dim")
    parts = [plain(trace.name, NAME), layout(trace)]
    if trace.health != events.HEALTH_FINITE:
        parts.append(health(trace))
    parts.append(Text(extent(trace)))
    if trace.HasField("norm") and trace.role != events.ROLE_LOSS:
        parts.append(Text(f"norm {figure(trace, 'norm')}"))
    return Text("  ").join(part for part in parts if part)


def _path(hops: Sequence[api.Hop]) -> list[Text]:
    moves = len({hop.step for hop in hops}) > 1, len({hop.rank for hop in hops}) > 1

    def row(hop: api.Hop) -> list[Text]:
        when = [f"step {hop.step}" * moves[0], f"rank {hop.rank}" * moves[1], word_of(hop, "phase")]
        ops = plain(", ".join(hop.op_types), "dim")
        return [Text(" ".join(filter(None, when))), _code(hop.path, hop.line, hop.text), ops]

    if len(hops) <= _HOPS_SHOWN:
        return _columns(map(row, hops))
    half = _HOPS_SHOWN // 2
    rows = _columns(map(row, [*hops[:half], *hops[1 - half :]]))
    between = len(hops) + sum(hop.skipped for hop in hops) - len(rows)
    return [*rows[:half], Text(f"... {plural(between, 'more line')}", "dim"), *rows[half:]]


def _sparkline(series: api.Series) -> list[Text]:
    values = list(series.values)
    # On a log scale once they span orders of magnitude, or all but the last would look flat.
    is_wide = min(values) > 0 and max(values) > 100 * min(values)
    heights = [math.log(value) for value in values] if is_wide else values
    low, extent = min(heights), max(heights) - min(heights)
    levels = (
        round((height - low) / extent * (len(_LEVELS) - 1)) if extent else 0 for height in heights
    )
    span = f"{values[0]:.3g} to {values[-1]:.3g}, steps {series.steps[0]} to {series.steps[-1]}"
    return [plain(series.name), Text("".join(_LEVELS[level] for level in levels), NAME), Text(span)]


def _line_of(site: api.Site) -> Text:
    return _code(
        site.path, site.line, next((c.text for c in site.context if c.number == site.line), "")
    )


def _code(path: str, line: int, text: str) -> Text:
    code, where = plain(text.strip()), place(path, line)
    code.truncate(_CODE_WIDTH, overflow="ellipsis")
    where.stylize(NAME)
    return Text.assemble(where, "  ", code)


def _capped(texts: list[Text], most: int, noun: str) -> list[Text]:
    more = Text(f"and {plural(len(texts) - most, f'more {noun}')}; --json lists them", "dim")
    return texts if len(texts) <= most else [*texts[:most], more]


def _columns(rows: Iterable[list[Text]]) -> list[Text]:
    rows = list(rows)
    for column in zip(*rows, strict=True):
        width = max(cell.cell_len for cell in column)
        for cell in column:
            cell.pad_right(width - cell.cell_len)
    return [Text("  ").join(row) for row in rows]


def _section(label: str, texts: Iterable[Text]) -> None:
    lines(
        Text.assemble((("" if index else label).ljust(_LABEL_WIDTH), "bold"), text)
        for index, text in enumerate(texts)
    )
