"""Contrastive Predictive Coding: from the sound so far, distinguish the next frames from all other frames.

van den Oord et al. (2018), section 2: https://arxiv.org/abs/1807.03748
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import losses
from config import _COUNT, Config, Range, _backbone, _evaluation, _heads, _projector, _views, setting
from models import Method
from networks import AUDIO_BACKBONES
from recipes import RECIPES
from utils import gather, my_rows

HOP = 160  # audio samples in a frame: the product of the strides


class Settings(Config):
    needs_the_package = True  # which reads audio

    steps_ahead: int = setting(12, _COUNT, "the number of future frames that each context predicts")
    sample_rate: int = setting(16000, Range(int, 1000, 768_000), "audio is resampled to this many Hz")
    window: int = setting(20480, Range(int, 2 * HOP, 2**24), f"the samples in a training clip; {HOP} make a frame")

    def faults(self) -> dict[str, Any]:
        least, archs = HOP * (self.steps_ahead + 1), " or ".join(AUDIO_BACKBONES)
        return super().faults() | {
            f"{self.method} cannot use --arch {self.arch}: use {archs}": self.arch not in AUDIO_BACKBONES,
            f"--window is too short to predict {self.steps_ahead} frames: use {least} or more": self.window < least,
        }


class CPC(Method, name="cpc", settings=Settings):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    @classmethod
    def from_config(cls, config: Settings, backbone: Any) -> Self:
        return cls(SequenceEncoder(backbone, config.steps_ahead))

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        waveforms, lengths = views  # time makes the pairs, so there are no views: only clips and their lengths
        # Convolutions make frames, a GRU sums up those so far, and K linear maps predict the next from that context.
        frames, predicted = self.encoder(waveforms)  # (n, L, D) and (n, L, K, D), for L frames and K steps ahead
        valid = self.encoder.backbone.valid_frames(gather(lengths), frames.shape[1])  # (N, L)
        return losses.cpc(predicted, gather(frames), valid, anchors=my_rows(len(valid)), log=self.log)


class AudioBackbone(nn.Module):
    """Strided convolutions turn a waveform into frames, and a GRU sums up the frames so far as a context.

    Nothing looks ahead: the convolutions pad on the left only, and each frame is normalised on its own.
    (Batch norm would pool over time, and so hand the context the future that it must predict.)
    """

    _GAIN = 20  # speech lies near 0.05 of full scale, where the first layer's biases would drown it

    def __init__(self, widths: list[int], kernels: list[int], strides: list[int], context_width: int = 256) -> None:
        super().__init__()
        shapes = zip(pairwise([1, *widths]), kernels, strides, strict=True)
        self.convs = nn.ModuleList(nn.Conv1d(*channels, kernel, stride) for channels, kernel, stride in shapes)
        self.paddings = [kernel - stride for kernel, stride in zip(kernels, strides, strict=True)]
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in widths)
        self.gru = nn.GRU(widths[-1], context_width, batch_first=True)
        self.frame_width, self.width = widths[-1], context_width

    def sequences(self, waveforms: Tensor) -> tuple[Tensor, Tensor]:
        """(N, samples) -> frames (N, L, frame_width) and contexts (N, L, width)."""
        x = self._GAIN * waveforms[:, :, None]
        for padding, conv, norm in zip(self.paddings, self.convs, self.norms, strict=True):
            x = F.relu(norm(conv(F.pad(x.mT, (padding, 0))).mT))
        with torch.amp.autocast("cuda", enabled=False):  # cuDNN may pick fp16 under bf16, where nothing scales the loss
            return x, self.gru(x.to(waveforms.dtype) if x.is_cuda else x)[0]

    def valid_frames(self, lengths: Tensor, count: int) -> Tensor:
        """(N,) lengths in samples -> (N, count), true for frames that hold no padding. Every clip has a first."""
        return torch.arange(count, device=lengths.device) < (lengths[:, None] // HOP).clamp(min=1)

    def forward(self, waveforms: Tensor, lengths: Tensor) -> Tensor:
        """A clip's features: its mean context, (N, width)."""
        _, contexts = self.sequences(F.pad(waveforms, (0, max(0, HOP - waveforms.shape[1]))))
        valid = self.valid_frames(lengths, contexts.shape[1])[:, :, None]
        return (contexts.float() * valid).sum(dim=1) / valid.sum(dim=1)


class SequenceEncoder(nn.Module):
    """Waveforms -> frames (N, L, D), and each context's linear predictions of the next K frames (N, L, K, D)."""

    def __init__(self, backbone: AudioBackbone, steps_ahead: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.predict = nn.Linear(backbone.width, steps_ahead * backbone.frame_width, bias=False)  # K maps in one

    @property
    def feature_layer(self) -> nn.Module:
        """Where the online probe reads the features, as the backbone runs in pieces."""
        return self.backbone.gru

    def forward(self, waveforms: Tensor) -> tuple[Tensor, Tensor]:
        frames, contexts = self.backbone.sequences(waveforms)
        return frames, self.predict(contexts).unflatten(2, (-1, frames.shape[2]))


# fmt: off
for topic in _backbone, _heads, _projector, _views, _evaluation:
    topic.not_for += ("cpc",)
AUDIO_BACKBONES["audio"] = partial(AudioBackbone, [512] * 5, [10, 8, 4, 4, 4], [5, 4, 2, 2, 2])
AUDIO_BACKBONES["quick-audio"] = partial(AudioBackbone, [64, 128, 128, 128, 128], [32, 4, 4, 4, 4], [10, 2, 2, 2, 2])

# loeweX/Greedy_InfoMax, trained end to end.
RECIPES["librispeech", "cpc"] = dict(
    arch="audio", batch_size=8, epochs=300, optimizer="adam", lr=2e-4, lr_exponent=0.5, weight_decay=0.0,
    warmup_epochs=0, lr_decay="none")
# Ours, chosen on held-out training data.
RECIPES["quick", "cpc"] = dict(
    arch="quick-audio", sample_rate=8000, window=5120, steps_ahead=6, batch_size=32, epochs=10,
    optimizer="muon", lr=1e-2, lr_exponent=0.5, weight_decay=0.05, warmup_epochs=0.5)
