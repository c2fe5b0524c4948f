"""Brings what an earlier release saved to today's format. No other code knows of older formats' settings."""

from pathlib import Path
from typing import Any

import torch

from twoview.data.history import SETS
from utils import FORMAT_VERSION, UserError

# What format 1 did, in the settings that its methods have gained since.
_FORMAT_1_SETTINGS: dict[str, Any] = {
    **dict(data_rules=1, eval_whole=False, pixel_range=None, ignore_alpha=False),
    **dict(min_steps=0, lr_decay="cosine", bias_lr_scale=1.0, lr_in_momentum=False, clip_norm=None),
    **dict(zero_init_residual=False, trained_blocks=0, freeze_statistics=False, backbone_lr_scale=1.0),
    **dict(embedding_bias=True, embedding_scale=False, head_init_std=None, rising_momentum=True),
    **dict(views=2, local_views=0, blur_kernel=None, vertical_flip_prob=0.0, turn_prob=0.0, interpolation="bilinear"),
    **dict(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
}
# And format 2. Its pixel range is taken for one that was given, which is never refused.
_FORMAT_2_SETTINGS: dict[str, Any] = dict(data_rules=2, columns=(), eval_squash=False, found_pixel_range=False)
_FORMAT_2_SETTINGS |= dict(adam_beta1=0.9, decay_tokens=False, embedding_shift=False, local_solarize_prob=0.0)
_RENAMED = {"own_views": "custom_views", "own_input": "custom_input"}  # since format 3


def upgrade(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """`content` has a "format_version" and a "config", and is a checkpoint, a classifier or an export's description."""
    if (version := content["format_version"]) > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}: update twoview to open it")
    settings = {_RENAMED.get(name, name): value for name, value in content["config"].items()}
    settings = (_FORMAT_1_SETTINGS if version == 1 else {}) | settings
    settings = (_FORMAT_2_SETTINGS if version <= 2 else {}) | settings
    rules = settings.get("data_rules", 4)  # a run keeps these, whichever release has saved it since
    settings |= {"range_of_type": rules == 1, "one_window_a_file": rules <= 2, "uneven_micro_batches": rules <= 2}
    settings.setdefault("freezes_unreached", version <= 3)
    if version <= 4 and settings.get("data") == "":  # others' weights, or an export, which may hold those
        settings["recipe"] = "adapt"
    settings.pop("fold_groups", None)  # now always on
    content = content | {"format_version": FORMAT_VERSION, "config": settings}
    if version < 4 and "model" in content:
        content |= {"width": settings.pop("own_width", None), "seen": _history(content, version)}
    if version < 4 and "step" in content and "data_fingerprint" in content:
        content |= _lengths(settings, n_items=int(content["data_fingerprint"].split()[0]))
        # A format-1 run that the second release resumed has format 2, but still these groups.
        for group in content.get("optimizer", {}).get("param_groups", []):
            group.update({"name": "", "lr_scale": 1.0, "decays": group["weight_decay"] > 0} | group)
    return content


def _history(content: dict[str, Any], version: int) -> dict[str, Any]:
    """A model that was trained by the rules of format 1 has none."""
    if not (seen := content.get("seen")):
        return dict.fromkeys(SETS, torch.zeros(0, dtype=torch.long)) | {"oldest_format": 1}
    labelled = seen["trained"] if "classes" in content else seen["trained"][:0]  # format 2 may have been fine-tuned
    was_taught = content["config"].get("teacher")
    taught = torch.cat([seen["trained"], seen["pretrained"]]).unique() if was_taught else labelled[:0]
    trained = torch.cat([seen["trained"], taught]).unique()
    return {"labelled": labelled, "taught": taught, "oldest_format": version} | seen | {"trained": trained}


def _lengths(c: dict[str, Any], n_items: int) -> dict[str, Any]:
    """A method's epoch was one pass, even where `min_steps` stretched the warm-up, and in format 3 `keep_every`."""
    one_pass = n_items // c["batch_size"]
    stretched = max(one_pass, c["min_steps"] / c["epochs"])
    total_steps = c["max_steps"] or round(c["epochs"] * stretched)
    warmup_steps = round(c["warmup_epochs"] * stretched)
    schedule = dict(steps_per_epoch=one_pass, total_steps=total_steps, warmup_steps=warmup_steps)
    return {"schedule": schedule, "kept_epoch_steps": stretched if c["data_rules"] == 3 else None}
