"""Says which line and phase an op belongs to. A backward op belongs to its forward op's line."""

import threading
from types import FrameType

import torch

from tensorblame.capture.torch import internals
from tensorblame.capture.torch.nodes import Node, Place
from tensorblame.capture.torch.sites import Site, Sites
from tensorblame.v1 import events_pb2 as events

# A graph seldom outlives its step, so far fewer forward ops are remembered from steps gone by.
_MOST_IN_A_STEP, _MOST_BETWEEN_STEPS = 100_000, 2048


class _ForwardOps:
    """By the number of the autograd node that each made. Each thread has its own numbering."""

    def __init__(self) -> None:
        self._recent: dict[int, Node] = {}
        self._older: dict[int, Node] = {}
        self._next = internals.next_autograd_number()
        self._last: Node | None = None

    def add(self, node: Node, needs_gradient: bool) -> None:
        upto = internals.next_autograd_number()
        if upto != self._next:
            # An op's autograd node is made just before it runs. Any other that is new was made just
            # after the op before, as for a write in place to a view.
            if self._last and upto - self._next <= 4:
                self._recent.update(dict.fromkeys(range(self._next, upto), self._last))
            if needs_gradient:
                self._recent[upto - 1] = node
            self.age(_MOST_IN_A_STEP)
        self._next, self._last = upto, node

    def age(self, most: int) -> None:
        if len(self._recent) > most:
            self._recent, self._older = {}, self._recent

    def get(self, number: int) -> Node | None:
        return self._recent.get(number) or self._older.get(number)


class Places:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._main = _ForwardOps()
        self._by_thread = {threading.get_ident(): self._main}
        # Set by the hooks: the optimizer that is running, and where backward was called.
        self.optimizer = ""
        self.backward_site: Site | None = None
        self.sees_compiled_code = False

    def next_step(self) -> None:
        for ops in self._by_thread.values():
            ops.age(_MOST_BETWEEN_STEPS)

    def call_site(self, frame: FrameType | None) -> Site:
        site = self._sites.position(frame).site
        assert site
        return site

    def of_op(self, frame: FrameType | None) -> Place | None:
        """None inside compiled code, where most of what happens is not seen."""
        autograd_node = internals.running_autograd_node()
        if autograd_node is not None:
            return self._in_backward(frame, autograd_node)
        position = self._sites.position(frame)
        if position.is_compiled and not self.sees_compiled_code:
            return None
        assert position.site
        if self.optimizer:
            return Place(position.site, events.PHASE_OPTIMIZER, scope=self.optimizer)
        if position.is_under_engine and self.backward_site:  # A callback at the end of the pass.
            return Place(self.backward_site, events.PHASE_BACKWARD, scope="backward")
        return Place(position.site, events.PHASE_FORWARD)

    def ran(self, node: Node, needs_gradient: bool) -> None:
        thread = threading.get_ident()
        if thread not in self._by_thread:
            self._by_thread[thread] = _ForwardOps()
        self._by_thread[thread].add(node, needs_gradient)

    def _in_backward(self, frame: FrameType | None, autograd_node: object) -> Place | None:
        # `autograd.grad` passes no hook of ours, so its caller is found on the stack.
        caller = self.backward_site or self._engine_caller(frame)
        position = self._sites.position(frame, within=caller)
        if position.is_compiled and not self.sees_compiled_code:
            return None
        if position.site:  # A custom function, a hook, or a checkpoint that runs its part again.
            is_forward = position.is_recomputing and torch.is_grad_enabled()
            return Place(
                position.site, events.PHASE_FORWARD if is_forward else events.PHASE_BACKWARD
            )
        ops = self._by_thread.get(threading.get_ident()) if position.is_under_engine else self._main
        is_custom = isinstance(autograd_node, torch.autograd.function.BackwardCFunction)
        forward = (
            ops.get(internals.autograd_number(autograd_node)) if ops and not is_custom else None
        )
        if forward is None:
            return Place(caller, events.PHASE_BACKWARD, scope="backward")
        return Place(forward.place.site, events.PHASE_BACKWARD, forward, f"{forward.name}/backward")

    def _engine_caller(self, frame: FrameType | None) -> Site:
        while frame is not None and frame.f_code is not internals.BACKWARD_ENGINE:
            frame = frame.f_back
        return self.call_site(frame and frame.f_back)
