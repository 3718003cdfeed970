"""The state that a forward and backward pass changes, apart from gradients."""

import random
from collections.abc import Sequence

import numpy as np
import torch

from tensorblame.capture.torch import internals


class Snapshot:
    """Random state and buffers, as they are now."""

    def __init__(self, owners: Sequence[torch.nn.Module], devices: Sequence[torch.device]) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._cpu = torch.get_rng_state()
        self._devices = {d: torch.get_device_module(d).get_rng_state(d) for d in devices}
        # A pass may write into a buffer, or put another tensor in its place.
        self._slots = [
            (owner, name, buffer)
            for owner in owners
            for name, buffer in owner.named_buffers(recurse=False)
            if not torch.nn.parameter.is_lazy(buffer)
        ]
        self._buffers = [buffer for _, _, buffer in self._slots]
        self._copies = [torch.empty_like(buffer) for buffer in self._buffers]
        internals.copy_all(self._copies, self._buffers)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        for owner, name, buffer in self._slots:
            setattr(owner, name, buffer)
        internals.copy_all(self._buffers, self._copies)


class GradientsAside:
    """Takes gradients off their leaves, so that a second backward pass cannot add to them."""

    def __init__(self, leaves: Sequence[torch.Tensor]) -> None:
        self._taken: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        for leaf in leaves:
            self._take(leaf)

    def take_all_behind(self, roots: Sequence[torch.Tensor]) -> None:
        """A loss can also depend on leaves that the model does not own."""
        for leaf in internals.leaves_behind(roots):
            self._take(leaf)

    def restore(self) -> None:
        for leaf, gradient in self._taken.values():
            leaf.grad = gradient

    def _take(self, leaf: torch.Tensor) -> None:
        if id(leaf) not in self._taken:
            self._taken[id(leaf)] = leaf, leaf.grad
            leaf.grad = None
