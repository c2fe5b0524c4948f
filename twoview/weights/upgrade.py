"""Brings what an earlier release saved to today's format. No other code knows of older formats' settings."""

from pathlib import Path
from typing import Any

from utils import UserError

FORMAT_VERSION = 3

# What format 1 did, in the settings that its methods have gained since.
_FORMAT_1_SETTINGS: dict[str, Any] = dict(
    data_rules=1,
    min_steps=0,
    lr_decay="cosine",
    bias_lr_scale=1.0,
    lr_in_momentum=False,
    clip_norm=None,
    zero_init_residual=False,
    trained_blocks=0,
    freeze_statistics=False,
    backbone_lr_scale=1.0,
    embedding_bias=True,
    embedding_scale=False,
    head_init_std=None,
    blur_kernel=None,
    vertical_flip_prob=0.0,
    turn_prob=0.0,
    interpolation="bilinear",
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
    views=2,
    local_views=0,
    eval_whole=False,
    pixel_range=None,
    ignore_alpha=False,
    rising_momentum=True,
)
# And format 2. Its pixel range is taken for one that was given, which is never refused.
_FORMAT_2_SETTINGS: dict[str, Any] = dict(data_rules=2, columns=(), eval_squash=False, found_pixel_range=False)
_FORMAT_2_SETTINGS |= dict(adam_beta1=0.9, decay_tokens=False, embedding_shift=False, local_solarize_prob=0.0)


def upgrade(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """`content` has a "format_version" and a "config", and is a checkpoint, a classifier or an export's description."""
    if content["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format version {content['format_version']}: update twoview to open it")
    settings = {name: value for name, value in content["config"].items() if name != "fold_groups"}  # now always on
    if content["format_version"] == 1:
        settings = _FORMAT_1_SETTINGS | settings
    if content["format_version"] <= 2:
        settings = _FORMAT_2_SETTINGS | settings
    if (seen := content.get("seen")) and "labelled" not in seen:  # an earlier classifier may have been fine-tuned
        seen["labelled"] = seen["trained"] if "classes" in content else seen["trained"][:0]
    # A format-1 run that the second release resumed has format 2, but still these groups.
    for group in content.get("optimizer", {}).get("param_groups", []):
        group.update({"name": "", "lr_scale": 1.0, "decays": group["weight_decay"] > 0} | group)
    return content | {"format_version": FORMAT_VERSION, "config": settings}
