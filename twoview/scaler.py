"""Gradient scaling for fp16."""

from typing import Any

import torch
from torch import Tensor, nn

from twoview import batching


class LossScaler(torch.amp.GradScaler):
    """A GradScaler that tells when it has skipped a step, and then undoes what that step did to batch norm."""

    overflowed = False  # in the latest step

    def __init__(self, model: nn.Module, device: torch.device, enabled: bool, init_scale: float = 2.0**16) -> None:
        super().__init__(device.type, init_scale, enabled=enabled)
        if enabled:
            model.register_forward_pre_hook(self._remember_statistics)

    def _remember_statistics(self, model: nn.Module, inputs: Any) -> None:
        self._restore_statistics = batching.remember_statistics(model)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        before = self.get_scale()  # without fp16 this is 1, and waits for nothing
        super().update(new_scale)
        self.overflowed = self.get_scale() < before  # the scale falls whenever a step is skipped
        if self.overflowed:
            self._restore_statistics()
