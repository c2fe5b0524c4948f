"""A method that uses every part of the `Method` contract at once. Importing it makes `--method demanding`."""

import copy
from dataclasses import replace

import torch
from torch import nn

import augment
import models
from recipes import RECIPES
from utils import gather, my_rows

ROW = RECIPES["quick", "simclr"] | dict(embedding_dim=8, hidden_dim=16, embedding_norm=False)


class Distance(nn.Module):
    """A child that is no network: it takes two arguments, looks at the whole batch and returns a scalar."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, a, b):
        return self.scale * (a - b - b.mean(dim=0)).square().mean()


def dim_(images, uniform):
    return images.mul_(uniform[:, 0, None, None, None])


class Demanding(models.Method, name="demanding"):
    evaluated_backbone = "average"

    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.distance, self.norm = encoder, Distance(), nn.LayerNorm(8)
        self.average = copy.deepcopy(encoder.backbone).requires_grad_(False)
        self.frozen = nn.Linear(8, 8)

    @classmethod
    def from_config(cls, config, backbone):
        return cls(models.build_encoder(config, backbone))

    def view_policies(self, config):
        first, second = config.view_policies()
        return [first, replace(second, size=16, min_crop=0.1, max_crop=0.3), replace(second, size=20, extras=(dim_,))]

    def forward(self, views):
        z = [gather(self.norm(self.frozen(self.encoder.head(self.encoder.backbone(x))))) for x in views]
        noise = augment.to_device(self.step_rng.standard_normal(tuple(z[0].shape)), z[0].device).to(z[0].dtype)
        self.log(noise=noise[my_rows(len(noise))], pixels=sum(x.shape[-1] for x in views), epoch=self.epochs_done)
        return self.distance(z[0] + noise, z[1]) + self.distance(z[0], z[2])

    def parameter_groups(self):
        return {"frozen": self.frozen.parameters()}

    def schedule_group(self, group, progress):
        if group["name"] == "frozen":
            group["lr"] = 0.0

    def after_step(self, progress):
        models.ema_update(self.average, self.encoder.backbone, 0.5)
