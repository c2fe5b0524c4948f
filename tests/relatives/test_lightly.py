"""Step for step against lightly: the same weights and views give the same losses and weights, in float64.

Ours is the real `train.build` and `train.training_loop`. The other side has lightly's heads, losses, momentum update
and LARS, joined as in its examples. Each reference states where the two differ by convention.

These conventions differ, and are set equal first:

- SimCLR. Here: batch norm sees both views at once; the last norm has no shift. There: each view apart; a shift.
- MoCo. Here: a symmetric loss enqueues after both terms. There: between them.
- BYOL. Here: the sum of 2 - 2 cos; m reaches 1 after the last step. There: the mean of -cos; at the last step.
- SimSiam. Here: the predictor's learning rate is constant; more than two views share a pass. There: it decays with
  the rest; a pass each.
- Barlow Twins, VICReg. Here: no bias in the last layer; Barlow Twins' λ is 0.0051. There: a bias; 0.005.
- DINO. Here: a pass for each size; the teacher warms up step by step; clipping and a decay schedule. There: a pass
  for each view; epoch by epoch; neither.
- LeJEPA. Here: directions from the seed and the step. There: from torch's generator; constants in float32.
- LARS. Here: divides by |g + decay w|. There: by |g| + decay |w| + 1e-8.
"""

import copy

import pytest
import torch
from torch import nn

import losses
import utils
from config import Schedule
from twoview import full_config
from twoview.training import full_run

from helpers import in_float64
from stepping import stepper

pytest.importorskip("lightly")
from lightly import loss as lightly_loss
from lightly.models.modules import heads
from lightly.models.utils import deactivate_requires_grad, get_weight_decay_parameters, update_momentum
from lightly.utils.lars import LARS
from lightly.utils.scheduler import cosine_schedule

STEPS, BATCH, WIDTH, HIDDEN, DIM = 5, 8, 256, 24, 12


def by_size(network, views):
    sizes = dict.fromkeys(view.shape for view in views)
    return [z for size in sizes for z in network(torch.cat([v for v in views if v.shape == size])).split(BATCH)]


class Reference(nn.Module):
    """Its trained parameters come in the order of ours. A subclass's `settings` are for our side."""

    def __init__(self, backbone, head, predictor=None):
        super().__init__()
        self.encoder, self.predictor = nn.Sequential(backbone, head), predictor

    def start(self, ours):
        """Called when it has our weights."""

    def momentum_copy(self):
        self.target = copy.deepcopy(self.encoder)
        deactivate_requires_grad(self.target)

    def before_step(self, step, optimizer):
        pass

    def after_step(self, step):
        pass


class SimCLR(Reference):
    """Both views make one batch, as in SimCLR's code; lightly's examples normalise each apart. Its last norm has a
    scale and a shift, where ours has the scale alone, so the shift is frozen."""

    settings = dict(embedding_norm=True, embedding_scale=True, temperature=0.2)

    def __init__(self, backbone):
        super().__init__(backbone, heads.SimCLRProjectionHead(WIDTH, HIDDEN, DIM))
        self.encoder[1].layers[-1].bias.requires_grad_(False)

    def forward(self, views):
        return lightly_loss.NTXentLoss(0.2)(*self.encoder(torch.cat(views)).chunk(2))


class MoCo(Reference):
    """One direction, as lightly enqueues between the two terms of a symmetric loss and we after both. One batch-norm
    group, in which no shuffle matters. Its EMA comes before a step and ours after, which is the same sequence."""

    settings = dict(head_norm=False, symmetric=False, bn_groups=1, queue_size=3 * BATCH, momentum=0.9, temperature=0.2)

    def __init__(self, backbone):
        super().__init__(backbone, heads.MoCoProjectionHead(WIDTH, HIDDEN, DIM))
        self.criterion = lightly_loss.NTXentLoss(0.2, memory_bank_size=(3 * BATCH, DIM))

    def start(self, ours):
        self.momentum_copy()
        self.criterion.memory_bank.bank = nn.functional.normalize(ours.queue, dim=1)

    def forward(self, views):
        return self.criterion(self.encoder(views[0]), self.target(views[1]))

    def after_step(self, step):
        update_momentum(self.encoder, self.target, 0.9)


class BYOL(Reference):
    """Its loss is the mean of -cos and ours the paper's sum of 2 - 2 cos, so its gradient is a quarter of ours. Its
    momentum reaches 1 at the last step, and ours one step later, as in the paper."""

    settings = dict(embedding_norm=False, momentum=0.8, loss_weight=0.25)

    def __init__(self, backbone):
        head, predictor = heads.BYOLProjectionHead(WIDTH, HIDDEN, DIM), heads.BYOLPredictionHead(DIM, HIDDEN, DIM)
        super().__init__(backbone, head, predictor)

    def start(self, ours):
        self.momentum_copy()

    def forward(self, views):
        p1, p2 = (self.predictor(self.encoder(x)) for x in views)
        z1, z2 = (self.target(x).detach() for x in views)
        criterion = lightly_loss.NegativeCosineSimilarity()
        return (criterion(p1, z2) + criterion(p2, z1)) / 2 + 1  # the constant has no gradient

    def after_step(self, step):
        update_momentum(self.encoder, self.target, cosine_schedule(step, STEPS + 1, 0.8, 1))


class SimSiam(Reference):
    """lightly's examples give the predictor the same learning rate as the rest, and the paper a constant one."""

    settings = dict(head_layers=3, embedding_norm=True, predictor_dim=6, constant_predictor_lr=False, views=2)

    def __init__(self, backbone):
        head, predictor = heads.SimSiamProjectionHead(WIDTH, HIDDEN, DIM), heads.SimSiamPredictionHead(DIM, 6, DIM)
        super().__init__(backbone, head, predictor)

    def forward(self, views):
        z = torch.stack([self.encoder(x) for x in views] if len(views) == 2 else by_size(self.encoder, views))
        criterion, index = lightly_loss.NegativeCosineSimilarity(), torch.arange(len(z))
        return sum(criterion(self.predictor(z[i]), z[index != i].detach().mean(dim=0)) for i in index) / len(z)


class FastSiam(SimSiam):
    """More than two views share a pass here, where lightly's example gives each its own."""

    settings = SimSiam.settings | dict(views=4)


class Barlow(Reference):
    """lightly's default weight is 0.005, and the authors' 0.0051. Its last layer has a bias, and theirs has none."""

    settings = dict(head_layers=3, embedding_bias=True, redundancy_weight=0.005)

    def __init__(self, backbone):
        super().__init__(backbone, heads.BarlowTwinsProjectionHead(WIDTH, HIDDEN, DIM))

    def forward(self, views):
        return lightly_loss.BarlowTwinsLoss()(*map(self.encoder, views))


class VICReg(Reference):
    """Its last layer has a bias, and the authors' has none."""

    settings = dict(head_layers=3, embedding_bias=True, invariance_weight=25.0, covariance_weight=1.0)

    def __init__(self, backbone):
        super().__init__(backbone, heads.VICRegProjectionHead(WIDTH, HIDDEN, DIM))

    def forward(self, views):
        return lightly_loss.VICRegLoss()(*map(self.encoder, views))


class DINO(Reference):
    """An epoch is two steps. lightly's examples pass each view apart and have no clipping or decay schedule, which
    come from torch here. Its head's hidden layers have biases, which ours has only without batch norm."""

    settings = dict(head_layers=3, head_norm=False, embedding_norm=False, prototypes=20, local_views=2, local_size=8)
    settings |= dict(momentum=0.8, frozen_prototype_epochs=1, clip_norm=0.5, final_weight_decay=0.0)
    settings |= dict(first_teacher_temperature=0.04, teacher_temperature=0.07, teacher_warmup_epochs=1.5)
    settings |= dict(head_init_std=0.3, center_momentum=0.9)

    def __init__(self, backbone):
        super().__init__(backbone, heads.DINOProjectionHead(WIDTH, HIDDEN, DIM, 20, freeze_last_layer=1))
        self.target = nn.Sequential(copy.deepcopy(backbone), heads.DINOProjectionHead(WIDTH, HIDDEN, DIM, 20))
        deactivate_requires_grad(self.target)
        self.criterion = lightly_loss.DINOLoss(20, 0.04, 0.07, warmup_teacher_temp_epochs=4)  # in steps, with both ends
        self.step = 0

    def start(self, ours):
        self.target.load_state_dict(self.encoder.state_dict())
        self.first_decay = ours.config.weight_decay

    def forward(self, views):
        return self.criterion(by_size(self.target, views[:2]), by_size(self.encoder, views), epoch=self.step)

    def before_step(self, step, optimizer):
        for parameter in trained(self):
            nn.utils.clip_grad_norm_(parameter, 0.5)
        self.encoder[1].cancel_last_layer_gradients(step // 2)
        optimizer.param_groups[0]["weight_decay"] = cosine_schedule(step, STEPS + 1, self.first_decay, 0)

    def after_step(self, step):
        update_momentum(self.encoder, self.target, cosine_schedule(step, STEPS + 1, 0.8, 1))
        self.step += 1


class LeJEPA(Reference):
    """It gets our directions. lightly rounds SIGReg's constants to float32, so they are worked out again."""

    settings = dict(head_layers=3, embedding_norm=False, local_views=2, local_size=8, sigreg_weight=0.05, directions=7)

    def __init__(self, backbone):
        super().__init__(backbone, heads.LeJEPAProjectionHead(WIDTH, HIDDEN, DIM))
        self.criterion = lightly_loss.LeJEPALoss(0.05, sigreg_num_vectors=7)
        sigreg = self.criterion.sigreg
        trapezoid, sigreg.phi = (
            (sigreg.weights / sigreg.phi * 16).round() / 16,
            torch.exp(-(sigreg.t.double() ** 2) / 2),
        )
        sigreg.weights = trapezoid * sigreg.phi
        each = (torch.from_numpy(utils.step_rng(0, step).standard_normal((DIM, 7))) for step in range(STEPS))
        sigreg._generate_unit_vectors = lambda *_, **__: nn.functional.normalize(next(each), dim=0)

    def forward(self, views):
        z = torch.stack(by_size(self.encoder, views))
        return self.criterion(global_proj=z[:2], local_proj=z[2:])


REFERENCES = {"simclr": SimCLR, "moco": MoCo, "byol": BYOL, "simsiam": SimSiam, "simsiam, 4 views": FastSiam}
REFERENCES |= {"barlow": Barlow, "vicreg": VICReg, "dino": DINO, "lejepa": LeJEPA}


def trained(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def their_optimizer(name, model, weight_decay):
    decayed, excluded = get_weight_decay_parameters([model])
    groups = [{"params": decayed}, {"params": excluded, "weight_decay": 0.0}]
    if name == "lars":
        return LARS(groups, lr=1.0, momentum=0.9, weight_decay=weight_decay, eps=0.0)
    return torch.optim.SGD(groups, lr=1.0, momentum=0.9, weight_decay=weight_decay)


# lightly's LARS divides by |gradient| + decay |w| + eps, and ours by |gradient + decay w|, as the methods' authors do.
# It adapts only where there is a decay, so the two meet at a decay next to nothing.
@pytest.mark.parametrize(("optimizer", "peak", "decay"), [("sgd", 0.01, 1e-3), ("lars", 0.05, 1e-20)])
@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")  # in lightly's head for DINO
@in_float64()
def test_step_for_step(name, optimizer, peak, decay):
    kind = REFERENCES[name]
    sizes = dict(batch_size=BATCH, hidden_dim=HIDDEN, embedding_dim=DIM, image_size=16)
    training = dict(optimizer=optimizer, lr=peak, lr_decay="linear", weight_decay=decay)
    c = full_config.resolve(name.partition(",")[0], **training, **sizes, **kind.settings)
    ours, *_ = parts = full_run.build(c, torch.device("cpu"), "fp32")
    our_step = stepper(parts, c, schedule=Schedule(steps_per_epoch=2, total_steps=STEPS, warmup_steps=0))

    theirs = kind(copy.deepcopy(ours.encoder.backbone))
    for their_parameter, parameter in zip(trained(theirs), trained(ours), strict=True):
        their_parameter.data.copy_(parameter)
    optimizer = their_optimizer(optimizer, theirs, c.weight_decay)
    theirs.start(ours)
    untrained = copy.deepcopy(trained(ours))

    for step in range(STEPS):
        views = [torch.randn(BATCH, 3, policy.size, policy.size) for policy in ours.view_policies(c)]
        lr = peak * (STEPS - step) / STEPS
        our_loss = our_step(views)

        their_loss = theirs(views)
        their_loss.backward()
        for group in optimizer.param_groups:
            group["lr"] = lr
        theirs.before_step(step, optimizer)
        optimizer.step()
        optimizer.zero_grad()
        theirs.after_step(step)
        torch.testing.assert_close(our_loss * c.loss_weight, their_loss.detach(), rtol=1e-9, atol=1e-12)

    torch.testing.assert_close(trained(ours), trained(theirs), rtol=1e-9, atol=1e-11)
    torch.testing.assert_close(
        ours.encoder.backbone.state_dict(), theirs.encoder[0].state_dict(), rtol=1e-9, atol=1e-11
    )
    assert all(
        (now - start).abs().max() > 1e-7 for now, start in zip(trained(ours), untrained, strict=True) if now.ndim > 1
    )
    if hasattr(theirs, "target"):
        frozen = [parameter for parameter in ours.parameters() if not parameter.requires_grad]
        but_gains = [parameter for key, parameter in theirs.target.named_parameters() if not key.endswith("weight_g")]
        torch.testing.assert_close(frozen, but_gains, rtol=1e-9, atol=1e-11)


def test_ibots_loss_on_patches():
    student, teacher, mask = torch.randn(4, 6, 9), torch.randn(4, 6, 9), torch.rand(4, 6) < 0.4
    mask[0] = False
    theirs = lightly_loss.IBOTPatchLoss(9, teacher_temp=0.5, student_temp=0.1)(
        teacher[mask], student[mask], mask[:, None]
    )
    ours = losses.ibot(student.flatten(0, 1), (teacher.flatten(0, 1) / 0.5).softmax(dim=1), mask, 0.1)
    torch.testing.assert_close(ours, theirs)
