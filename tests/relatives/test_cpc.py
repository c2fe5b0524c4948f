"""CPC's network."""

import torch

import config
import models
from networks import build_backbone

from helpers import assert_identical


def test_cpcs_context_never_sees_the_future_in_training_mode():
    backbone, waveforms = build_backbone("quick-audio").train(), torch.randn(2, 1600, requires_grad=True)
    _, contexts = backbone.sequences(waveforms)
    (gradient,) = torch.autograd.grad(contexts[0, 3].sum(), waveforms)
    assert gradient[0, : 4 * 160].count_nonzero() > 600
    assert gradient[0, 4 * 160 :].count_nonzero() == 0 and gradient[1].count_nonzero() == 0


def test_padding_reaches_neither_cpcs_loss_nor_its_features():
    model = models.build_method(config.resolve("cpc", steps_ahead=2))
    clean, lengths = torch.randn(3, 1600), torch.tensor([1600, 900, 170])
    padding = torch.arange(1600) >= lengths[:, None]
    noisy = torch.where(padding, torch.randn(3, 1600), clean)
    clean[padding] = 0
    assert_identical(model([clean, lengths]), model([noisy, lengths]))
    backbone = model.encoder.backbone
    assert_identical(backbone(clean, lengths), backbone(noisy, lengths))
    torch.testing.assert_close(backbone(clean[1:2, :900], lengths[1:2]), backbone(clean, lengths)[1:2])
