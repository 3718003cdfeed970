"""Works out training steps, which no event of a dump carries."""

import numpy as np

from tensorblame.columns.codec import Ints, Mask


class GraphSteps:
    """A step begins when a tensor of a training graph is traced again.

    Ops run in no fixed order, so no single tensor marks the start.
    """

    def __init__(self) -> None:
        self._step = 0
        self._seen = np.empty(0, np.int64)

    def assign(self, tensors: Ints, in_training_graph: Mask, only_forward: Mask) -> Ints:
        """The step of each of the next traces, given a number for its tensor.

        Traces of graphs that only run forward, such as a loop's body, go with the step after them.
        """
        places = np.flatnonzero(in_training_graph)
        marks = np.concatenate([self._seen, tensors[places]])
        order = np.argsort(marks, kind="stable")
        recurs = marks[order[1:]] == marks[order[:-1]]
        next_time = np.full(len(marks) + 1, len(marks))
        next_time[order[:-1][recurs]] = order[1:][recurs]
        first_repeat_from = np.minimum.accumulate(next_time[::-1])[::-1]

        begins = np.zeros(len(tensors), np.int64)
        after_others = np.where(only_forward, 0, np.arange(1, len(tensors) + 1))
        lead_in = np.maximum.accumulate(np.concatenate([[0], after_others]))
        start = 0
        while (repeat := first_repeat_from[start]) < len(marks):
            begins[lead_in[places[repeat - len(self._seen)]]] = 1
            start = repeat
        steps = self._step + np.cumsum(begins)
        self._step += int(begins.sum())
        self._seen = marks[start:]
        return steps


class EagerSteps:
    """A step begins when, after a backward pass, an op that came before that pass runs again."""

    def __init__(self) -> None:
        self._step = 0
        self._before_backward: set[int] = set()
        self.is_after_backward = False

    def assign(self, node_id: int, is_backward: bool, is_training_call: bool) -> int:
        if self.is_after_backward and node_id in self._before_backward:
            self._step += 1
            self._before_backward.clear()
            self.is_after_backward = False
        if not self.is_after_backward and not is_backward:
            self._before_backward.add(node_id)
        self.is_after_backward |= is_backward or is_training_call
        return self._step
