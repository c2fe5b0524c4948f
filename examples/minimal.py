"""SimCLR, MoCo or BYOL on the bundled images, with the core files alone and a plain AdamW loop.

python -m examples.minimal moco

To start a project of your own, copy this file beside losses.py, models.py, augment.py, utils.py, networks.py, config.py
and recipes.py. They need only torch, torchvision and numpy.
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import augment
import config
import models
import utils


def load(path: str, split: str) -> tuple[Tensor, Tensor]:
    """uint8 images (N, 3, 28, 28), and their labels (N,)."""
    with np.load(path) as arrays:
        gray, labels = torch.from_numpy(arrays[f"{split}_images"]), torch.from_numpy(arrays[f"{split}_labels"])
    return gray[:, None].expand(-1, 3, -1, -1), labels.long()


@torch.no_grad()
def embed(backbone: nn.Module, images: Tensor) -> Tensor:
    backbone.eval()
    features = torch.cat([backbone(augment.normalize_(batch / 255)) for batch in images.split(500)])
    backbone.train()
    return F.normalize(features, dim=1)


def knn_accuracy(backbone: nn.Module, train: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor]) -> float:
    """Each test image takes the commonest class of its 20 nearest training images."""
    (train_images, train_labels), (test_images, test_labels) = train, test
    cosines = embed(backbone, test_images) @ embed(backbone, train_images).T
    predicted = train_labels[cosines.topk(20).indices].mode().values
    return 100 * (predicted == test_labels).float().mean().item()


def main(method: str, steps: int, data: str) -> None:
    train, test = load(data, "train"), load(data, "test")
    images = train[0]  # training never sees a label

    settings = config.resolve(method, "quick", batch_size=128)  # a small network, and 24 px views
    model = models.build_method(settings).to(memory_format=torch.channels_last)  # faster on a CPU
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0.05)
    rng = np.random.default_rng(0)
    print(f"untrained: kNN accuracy {knn_accuracy(model.encoder.backbone, train, test):.1f}%")

    for step in range(steps):
        batch = images[rng.choice(len(images), settings.batch_size, replace=False)]
        views = augment.random_views(batch, settings.view_policies(), rng)
        optimizer.param_groups[0]["lr"] = utils.learning_rate(step, steps, peak=3e-3, warmup_steps=20)

        loss = model(views)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        model.after_step(progress=step / steps)  # the EMA, and MoCo's queue

        if step % max(1, steps // 4) == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    print(f"trained: kNN accuracy {knn_accuracy(model.encoder.backbone, train, test):.1f}%")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("method", nargs="?", choices=["simclr", "moco", "byol"], default="simclr")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--data", default="assets/sample.npz")
    main(**vars(parser.parse_args()))
