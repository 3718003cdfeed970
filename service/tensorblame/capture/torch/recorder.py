"""The parts that ops and vitals both record with."""

import logging
import math
import threading
from collections.abc import Sequence

import torch

from tensorblame.capture.settings import Settings
from tensorblame.capture.torch.extras import Stopwatch, Values
from tensorblame.capture.torch.forms import Outline, outline_of
from tensorblame.capture.torch.journal import UNTRACED, Journal, Traced
from tensorblame.capture.torch.lineage import UNOBSERVED, Lineage
from tensorblame.capture.torch.memory import readable
from tensorblame.capture.torch.meter import UNMEASURED, Figures, Meter
from tensorblame.capture.torch.module_names import ModuleNames
from tensorblame.capture.torch.nodes import Node, Nodes, Place
from tensorblame.capture.torch.places import Places
from tensorblame.capture.torch.sites import Sites
from tensorblame.client.outbox import Outbox
from tensorblame.client.source_registry import SourceRegistry
from tensorblame.v1 import events_pb2 as events

logger = logging.getLogger("tensorblame")


class Recorder:
    def __init__(self, settings: Settings, outbox: Outbox) -> None:
        # Autograd runs a thread to a device.
        self.lock = threading.RLock()
        self.meter = Meter(wait=settings.fault_values)
        self.journal = Journal(outbox, self.meter)
        self.lineage = Lineage()
        self.modules = ModuleNames()
        self.places = Places(Sites(SourceRegistry(outbox.add), self.modules))
        self.nodes = Nodes(outbox.add)
        self.values = Values(settings, self.journal, outbox)
        self.stopwatch = Stopwatch(outbox) if settings.profile else None
        # The last call of compiled code, which unknown tensors are put down to.
        self.compiled_call: Place | None = None
        self._has_failed = False

    def add(
        self,
        node: Node,
        slot: int,
        tensor: torch.Tensor,
        outline: Outline,
        figures: Figures,
        inputs: Sequence[Traced],
        role: int = events.ROLE_UNSPECIFIED,
        norm: float = math.nan,
    ) -> Traced:
        if not node.is_defined:
            self.nodes.define(node, inputs, outline.layout.device, {})
        traced = self.journal.add(node.id, slot, outline, figures, inputs, role, norm)
        if self.values.pattern and figures is not UNMEASURED:
            self.values.keep_if_selected(f"{node.name}:{slot}", traced, tensor)
        return traced

    def read(self, tensor: torch.Tensor, place: Place) -> Traced:
        """The trace of a tensor's present contents. If none has them, one is made at `place`."""
        return self.lineage.known(tensor) or self.read_anew(tensor, place)

    def read_anew(self, tensor: torch.Tensor, place: Place) -> Traced:
        def observe(
            op_type: str, memory: torch.Tensor, writes: Sequence[Traced], figures: Figures | None
        ) -> Traced:
            at = self.compiled_call if op_type == UNOBSERVED and self.compiled_call else place
            name = self.modules.known(tensor)
            node = (
                self.nodes.named(at, op_type, name)
                if name
                else self.nodes.next(at, op_type, counted=torch.is_grad_enabled())
            )
            figures = figures or self.meter.measure(memory)
            return self.add(node, 0, memory, outline_of(memory), figures, writes)

        memory = readable(tensor)
        return UNTRACED if memory is None else self.lineage.read(memory, observe)

    def publish(self, is_last: bool = False) -> None:
        if self.stopwatch:
            self.stopwatch.publish(self.journal.step)
        self.values.publish(self.journal.step)
        self.journal.publish(is_last)

    def failed(self, doing: str, error: Exception) -> None:
        """Our own failure costs a gap, and never the training."""
        self.lineage.distrust()
        self.journal.note(
            events.GAP_KIND_HIDDEN, f"Tracing failed at {doing}: {type(error).__name__}."
        )
        if not self._has_failed:
            self._has_failed = True
            logger.warning(
                "tensorblame: tracing failed at %s. Training goes on.", doing, exc_info=error
            )
