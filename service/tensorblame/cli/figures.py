"""Times, places and a trace's figures, in the words that all commands use."""

from collections.abc import Iterable
from typing import Literal

from rich.text import Text

from tensorblame.cli.output import BAD, NAME, count, plain, table
from tensorblame.client.tables import enum_word
from tensorblame.v1 import events_pb2 as events
from tensorblame.v1.tensors_pb2 import TraceSummary

TimeUnit = Literal["us", "ms", "s"]
NANOSECONDS: dict[TimeUnit, int] = {"s": 10**9, "ms": 10**6, "us": 10**3}

_BAR_CELLS = 10
_EIGHTHS = " ▏▎▍▌▋▊▉"


def duration(nanoseconds: int, unit: TimeUnit | None = None) -> str:
    if unit:
        return f"{nanoseconds / NANOSECONDS[unit]:,.{1 if unit == 'us' else 3}f} {unit}"
    unit = next((name for name, size in NANOSECONDS.items() if nanoseconds >= size), "us")
    return f"{nanoseconds / NANOSECONDS[unit]:,.{1 if unit == 'us' else 2}f} {unit}"


def bar(part: int, whole: int) -> Text:
    eighths = max(round(part / whole * _BAR_CELLS * 8), 1) if part else 0
    return Text("█" * (eighths // 8) + _EIGHTHS[eighths % 8].strip(), NAME)


def place(path: str, line: int) -> Text:
    name = path.replace("\\", "/").rpartition("/")[2]
    return plain(f"{name}:{line}" if path else "")


def non_finite_traces(non_finite: int, measured: int) -> Text:
    return count(non_finite, BAD) if measured else Text("not seen", "dim")


def layout(trace: TraceSummary) -> Text:
    dims = ", ".join(str(dim) if dim >= 0 else "?" for dim in trace.shape.dims)
    return plain(trace.dtype + (f"[{dims}]" if trace.HasField("shape") else ""))


def health(trace: TraceSummary) -> Text:
    if trace.health != events.HEALTH_NON_FINITE:
        return Text("finite") if trace.health else Text("not seen", "dim")
    kinds = {"NaN": trace.nan, "-Inf": trace.negative_inf, "+Inf": trace.positive_inf}
    found = ", ".join(f"{number:,} {kind}" for kind, number in kinds.items() if number)
    whole = f" of {trace.size:,}" if trace.HasField("size") else ""
    return Text(found + whole if found else "non-finite", BAD)


def figure(trace: TraceSummary, name: Literal["step", "size", "min", "max", "norm"]) -> Text:
    """Empty if it was not measured."""
    if not trace.HasField(name):
        return Text()
    return Text(format(getattr(trace, name), {"step": "d", "size": ",d"}.get(name, ".4g")))


FIGURE_HEADINGS = ("type?", "health", ">min?", ">max?", ">norm?", "role?")


def figures(trace: TraceSummary) -> list[Text]:
    magnitudes = figure(trace, "min"), figure(trace, "max"), figure(trace, "norm")
    return [
        layout(trace),
        health(trace),
        *magnitudes,
        Text(enum_word(events.Role.Name(trace.role))),
    ]


def trace_table(traces: Iterable[TraceSummary]) -> None:
    """Each tensor's traces are numbered as `tensor --number` counts them."""
    traces = list(traces)
    has_ranks = any(trace.rank for trace in traces)
    numbers = dict.fromkeys((trace.name for trace in traces), -1)
    rows = []
    for trace in traces:
        numbers[trace.name] += 1
        rows.append(
            [
                plain(trace.name if len(numbers) > 1 else "", NAME),
                Text(str(numbers[trace.name]), "dim"),
                figure(trace, "step"),
                Text(str(trace.rank) if has_ranks else ""),
                Text(duration(trace.elapsed_us * 1000, "ms")),
                *figures(trace),
            ]
        )
    table(["tensor?", ">#", ">step?", ">rank?", ">time", *FIGURE_HEADINGS], rows)
