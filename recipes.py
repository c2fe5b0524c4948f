"""The named recipes of SimCLR, MoCo and BYOL. A run takes the defaults of `config.Config`, its recipe, and its flags.

Each published recipe names its source. An "adapted" one carries a published one over to other data. A method that you
add has the settings, such as `temperature` or `views`, that its recipes name.
"""

from typing import Any

# The papers' views. Jitter is (brightness, contrast, saturation, hue); the pairs are for the first and the second view.
_SIMCLR_VIEWS = dict(jitter=(0.8, 0.8, 0.8, 0.2), blur_prob=(0.5, 0.5))
_MOCO_VIEWS = dict(min_crop=0.2, jitter=(0.4, 0.4, 0.4, 0.1), blur_prob=(0.5, 0.5))
_BYOL_VIEWS = dict(jitter=(0.4, 0.4, 0.2, 0.1), blur_prob=(1.0, 0.1), solarize_prob=(0.0, 0.2))

# The network and the input sizes that a recipe's methods share.
_IMAGENET = dict(arch="resnet50", image_size=224, eval_resize=256, eval_size=224)
_CIFAR = dict(arch="resnet18", image_size=32, eval_resize=32, eval_size=32, batch_size=512)
_STL10 = dict(arch="resnet18", image_size=96, eval_resize=96, eval_size=96, epochs=300)
_PHOTOS = dict(arch="resnet18", image_size=128, eval_resize=146, eval_size=128, batch_size=128, epochs=100)
_PHOTOS |= dict(optimizer="adamw", lr=1e-3, lr_exponent=0.5, weight_decay=0.05, warmup_epochs=5)
_QUICK = dict(arch="quick", image_size=24, eval_resize=32, eval_size=32, batch_size=256, epochs=15)
_QUICK |= dict(optimizer="muon", lr=2e-2, lr_exponent=0.5, weight_decay=0.1, warmup_epochs=0.5, min_crop=0.2)
_SPEEDRUN = dict(_QUICK, arch="speedrun2", image_size=16, epochs=12, lr=2.4e-2, lr_decay="linear", warmup_epochs=0.25)
_SPEEDRUN |= dict(gray_prob=0.3, head_layers=0, embedding_dim=64)

# MoCo's and lightly's SGD has no warm-up, and decays every parameter.
_PLAIN_SGD = dict(optimizer="sgd", weight_decay=5e-4, spare_norm_and_bias=False, warmup_epochs=0)
# What SimCLR's and BYOL's own code does.
_GOOGLE_RESNET = dict(zero_init_residual=True, interpolation="bicubic")
# SimCLR's own code. Its loss is the sum over both directions, where `losses.nt_xent` is their mean.
_SIMCLR_CODE = dict(_GOOGLE_RESNET, loss_weight=2.0, lr_in_momentum=True)
_SIMCLR_CODE |= dict(head_layers=3, head_init_std=0.01, embedding_norm=True, embedding_scale=True)

# fmt: off
RECIPES: dict[tuple[str, str], dict[str, Any]] = {
    # google-research/simclr: lr = 0.075 sqrt(batch). The paper has a head of two layers, and a weight decay of 1e-6.
    ("imagenet", "simclr"): dict(
        _IMAGENET | _SIMCLR_VIEWS | _SIMCLR_CODE, temperature=0.1, hidden_dim=2048, embedding_dim=128,
        batch_size=4096, epochs=100, optimizer="lars", lr=4.8, lr_exponent=0.5, weight_decay=1e-4, warmup_epochs=10),
    # facebookresearch/moco, v2.
    ("imagenet", "moco"): dict(
        _IMAGENET | _MOCO_VIEWS, temperature=0.2, momentum=0.999, queue_size=65536, symmetric=False,
        hidden_dim=2048, embedding_dim=128, head_norm=False,
        batch_size=256, epochs=200, optimizer="sgd", lr=0.03, weight_decay=1e-4, warmup_epochs=0,
        spare_norm_and_bias=False),
    # google-deepmind/deepmind-research: lr = 0.2 batch / 256.
    ("imagenet", "byol"): dict(
        _IMAGENET | _BYOL_VIEWS | _GOOGLE_RESNET, momentum=0.996, hidden_dim=4096, embedding_dim=256,
        embedding_bias=False, batch_size=4096, epochs=1000, optimizer="lars", lr=3.2, weight_decay=1.5e-6),

    # google-research/simclr.
    ("cifar", "simclr"): dict(_CIFAR | _SIMCLR_CODE, epochs=1000, optimizer="lars", lr=2.0, weight_decay=1e-4),
    # facebookresearch/moco, the CIFAR-10 demo with its symmetric loss, which is the sum over both directions.
    ("cifar", "moco"): dict(
        _CIFAR | _PLAIN_SGD, epochs=200, lr=0.06, temperature=0.1, momentum=0.99, queue_size=4096, head_layers=1,
        loss_weight=2.0),
    # lightly's CIFAR-10 benchmark. Its loss is the mean of -cos, a quarter of the paper's.
    ("cifar", "byol"): dict(
        _CIFAR | _PLAIN_SGD, epochs=200, lr=0.24, loss_weight=0.25, momentum=0.99, rising_momentum=False,
        hidden_dim=1024, embedding_dim=256),

    # The-AI-Summer/simclr, without its gradient accumulation.
    ("stl10", "simclr"): dict(
        _STL10 | _SIMCLR_VIEWS, batch_size=200, optimizer="adam", lr=3e-4, lr_exponent=0.5, embedding_norm=True,
        embedding_shift=True, blur_kernel=3),
    # Adapted: the cifar recipes with each paper's views.
    ("stl10", "moco"): dict(
        _STL10 | _MOCO_VIEWS | _PLAIN_SGD, batch_size=512, lr=0.06, temperature=0.2, momentum=0.99, queue_size=16384,
        head_norm=False, loss_weight=2.0),
    ("stl10", "byol"): dict(
        _STL10 | _BYOL_VIEWS | _PLAIN_SGD, batch_size=512, lr=0.24, loss_weight=0.25, momentum=0.99, hidden_dim=1024,
        embedding_dim=256),

    # Adapted: each paper's views, with an optimiser that suits a small batch.
    ("photos", "simclr"): dict(_PHOTOS | _SIMCLR_VIEWS, min_crop=0.2, temperature=0.2, embedding_norm=True),
    ("photos", "moco"): dict(_PHOTOS | _MOCO_VIEWS, temperature=0.2, momentum=0.99, queue_size=2048),
    ("photos", "byol"): dict(_PHOTOS | _BYOL_VIEWS, min_crop=0.2, momentum=0.99, hidden_dim=1024, embedding_dim=256),

    # Ours, chosen on held-out training data.
    ("quick", "simclr"): dict(_QUICK, temperature=0.1, embedding_norm=True),
    ("quick", "moco"): dict(_QUICK, temperature=0.1, momentum=0.9, queue_size=1024, bn_groups=8),
    ("quick", "byol"): dict(
        _QUICK, momentum=0.5, hidden_dim=1024, embedding_dim=64, embedding_norm=True, min_crop=0.25),
    # Ours: the most accuracy on CIFAR-10 in minutes of two cores, chosen on held-out training data.
    ("speedrun", "simclr"): dict(_SPEEDRUN, temperature=0.07, views=3),
    ("speedrun", "moco"): dict(_SPEEDRUN, temperature=0.07, momentum=0.9, queue_size=1024, bn_groups=2),
    ("speedrun", "byol"): dict(_SPEEDRUN, momentum=0.8, hidden_dim=512, epochs=24),
    ("speedrun-long", "simclr"): dict(
        _SPEEDRUN, arch="speedrun3", epochs=24, lr=1.2e-2, temperature=0.15, views=3, jitter_prob=0.6, gray_prob=0.2),
    # Ours: the most accuracy for a second on a CPU, chosen on held-out training data.
    ("fast", "simclr"): dict(
        _QUICK, arch="fast", batch_size=128, epochs=5, lr=1.6e-2, lr_decay="linear", warmup_epochs=0.08, views=3,
        temperature=0.07, head_layers=1, embedding_norm=True),
}
# fmt: on

# What `--optimizer` brings when it is not the recipe's own. The learning rates are for a batch of 256.
OPTIMIZERS: dict[str, dict[str, float]] = {
    "lars": dict(lr=1.0, lr_exponent=1.0, weight_decay=1e-6),
    "sgd": dict(lr=0.06, lr_exponent=1.0, weight_decay=5e-4),
    "adam": dict(lr=1e-3, lr_exponent=0.5, weight_decay=1e-6),
    "adamw": dict(lr=1e-3, lr_exponent=0.5, weight_decay=0.05),
    "muon": dict(lr=1e-2, lr_exponent=0.5, weight_decay=0.05),
}
