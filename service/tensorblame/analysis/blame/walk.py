"""The rules of blame: which bad input to follow, and where to stop."""

from dataclasses import dataclass

from tensorblame.analysis.blame.dataflow import Dataflow
from tensorblame.analysis.blame.op_kinds import OpKind, kind_of
from tensorblame.analysis.history import Trace
from tensorblame.analysis.run_view import RunView
from tensorblame.columns.codec import UNKNOWN

Key = tuple[int, int]


@dataclass(frozen=True)
class Blame:
    # From the origin to the damage.
    path: list[Trace]
    # Where an infinity that the origin misused was written on purpose.
    mask: Trace | None = None

    @property
    def origin(self) -> Trace:
        return self.path[0]


class Walker:
    def __init__(self, run: RunView, flow: Dataflow) -> None:
        self._run, self._flow = run, flow
        self._masks: dict[Key, Trace | None] = {}

    def blame(self, damage: Trace) -> Blame:
        path, seen = [damage], {damage.key}
        while suspects := [t for t in self._flow.suspects(path[-1]) if t.key not in seen]:
            trace = path[-1]
            real = [each for each in suspects if each.nan > 0 or not self._excused(each, trace)]
            if not real:
                # A mask is no fault, so blame stays with the first op that gave something else.
                if not _only_passes_on(trace, suspects) or len(path) > 1:
                    return Blame(path[::-1], self._excused(suspects[0], trace))
                return self._blame_leak(path, suspects[0])
            path.append(real[0] if len(real) == 1 else min(real, key=lambda t: _rank(t, trace)))
            seen.add(path[-1].key)
        return Blame(path[::-1])

    def mask_behind(self, trace: Trace) -> Trace | None:
        """If all its bad values are infinities that the program meant: where it wrote one."""
        pending = [trace]
        sources: dict[Key, list[Trace]] = {}
        while pending:  # Not recursion, since a mask can pass through any number of ops.
            top = pending[-1]
            if top.key in self._masks or top.nan > 0:
                self._masks.setdefault(pending.pop().key, None)
            elif top.key not in sources:
                sources[top.key] = self._flow.suspects(top)
                pending += [each for each in sources[top.key] if each.key not in sources]
            else:
                self._masks[pending.pop().key] = self._judge(top, sources[top.key])
        return self._masks[trace.key]

    def _judge(self, trace: Trace, sources: list[Trace]) -> Trace | None:
        if not sources:
            return trace if self._is_written(trace) else None
        masks = [self._masks.get(each.key) for each in sources]
        # An op may flip a mask's sign. If it gives both signs from one, it overflowed as well.
        is_two_sided = trace.negative_inf > 0 and trace.positive_inf > 0
        if not all(masks) or (is_two_sided and not _only_passes_on(trace, sources)):
            return None
        return trace if self._is_constant(trace) else masks[0]

    def _is_written(self, root: Trace) -> bool:
        kind = kind_of(root.node.op_type)
        if kind in (OpKind.ENTRY, OpKind.VARIABLE):
            # A lone number is a literal. A mask from outside is there in every step.
            return root.row["size"] == 1 or is_chronic(root)
        return kind is OpKind.CONSTANT or self._is_constant(root)

    def _is_constant(self, trace: Trace) -> bool:
        details = self._run.details.get(trace.node_id)
        return details is not None and "constant" in details.attributes

    def _excused(self, suspect: Trace, reader: Trace) -> Trace | None:
        """The mask that a suspect with no NaN comes from, if it is one."""
        if mask := self.mask_behind(suspect):
            return mask
        # A softmax expects -inf, however it was made, unless this step is the first to compute one.
        if kind_of(reader.node.op_type) is OpKind.SOFTMAX and suspect.positive_inf == 0:
            root = self._root(suspect)
            is_outside = kind_of(root.node.op_type) in (OpKind.ENTRY, OpKind.VARIABLE)
            return root if is_outside or is_chronic(root) else None
        return None

    def _root(self, trace: Trace) -> Trace:
        seen = {trace.key}
        while earlier := [t for t in self._flow.suspects(trace) if t.key not in seen]:
            trace = min(earlier, key=lambda each: (is_chronic(each), each.order))
            seen.add(trace.key)
        return trace

    def _blame_leak(self, path: list[Trace], suspect: Trace) -> Blame:
        """A mask reached the damage as it was. The op that turned its sign, if any, used it."""
        mask = self.mask_behind(suspect)
        path.append(suspect)
        while (earlier := self._flow.suspects(path[-1])) and _only_passes_on(path[-1], earlier):
            if any(earlier[0].key == each.key for each in path):
                break
            path.append(earlier[0])
        return Blame(path[::-1], None if mask and mask.key == path[-1].key else mask)


def is_chronic(trace: Trace) -> bool:
    """Its tensor was non-finite in an earlier step too, and that did no damage."""
    tensor = trace.history.bad_tensors.get((trace.node_id, trace.slot))
    return tensor is not None and UNKNOWN < tensor.first_bad_step < trace.step


def _rank(suspect: Trace, reader: Trace) -> tuple[bool, bool, bool, int]:
    """The likeliest of several bad inputs sorts first: other things equal, the earliest."""
    # Where a NaN gets through it stays a NaN, so it cannot explain a result that has none.
    cannot_explain = reader.nan == 0 and suspect.negative_inf == suspect.positive_inf == 0
    # A selection drops most of one branch, and passes on what it takes of the other.
    is_selection = kind_of(reader.node.op_type) is OpKind.CONSTANT
    mismatch = is_selection and _counts(suspect) != _counts(reader)
    return cannot_explain, is_chronic(suspect), mismatch, suspect.order


def _only_passes_on(trace: Trace, sources: list[Trace]) -> bool:
    """It has no kind of bad value that they lack."""
    return all(
        own <= 0 or any(count > 0 for count in theirs)
        for own, *theirs in zip(_counts(trace), *map(_counts, sources), strict=True)
    )


def _counts(trace: Trace) -> tuple[int, int, int]:
    return trace.nan, trace.negative_inf, trace.positive_inf
