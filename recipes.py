"""The named recipes. A run takes the defaults of `config.Config`, then its recipe, then its flags.

Unless --recipe says otherwise, the bundled sample gets `quick`. A folder gets `photos`, or `cifar` if most of its
images are at most 64 px. Others' pretrained weights get `adapt`.

Each published recipe names its source. An "adapted" one carries a published one over to other data. None inherits from
another. A method that you add has the settings, such as `temperature` or `views`, that its recipes name.
"""

from typing import Any

# Views. Jitter is (brightness, contrast, saturation, hue); the pairs are for the first and the second view.
_SIMCLR_VIEWS = dict(jitter=(0.8, 0.8, 0.8, 0.2), blur_prob=(0.5, 0.5))
_MOCO_VIEWS = dict(min_crop=0.2, jitter=(0.4, 0.4, 0.4, 0.1), blur_prob=(0.5, 0.5))
_BYOL_VIEWS = dict(jitter=(0.4, 0.4, 0.2, 0.1), blur_prob=(1.0, 0.1), solarize_prob=(0.0, 0.2))
_LEJEPA_VIEWS = dict(_BYOL_VIEWS, min_crop=0.3, local_crop=(0.05, 0.3), blur_prob=(0.5, 0.5))
_LEJEPA_VIEWS |= dict(solarize_prob=(0.2, 0.2), local_solarize_prob=0.2)

# The network and the input sizes that a recipe's methods share.
_QUICK = dict(arch="quick", image_size=24, eval_resize=32, eval_size=32, batch_size=256, epochs=15)
_QUICK |= dict(optimizer="muon", lr=2e-2, lr_exponent=0.5, weight_decay=0.1, warmup_epochs=0.5, min_crop=0.2)
_CIFAR = dict(arch="resnet18", image_size=32, eval_resize=32, eval_size=32, batch_size=512)
_STL10 = dict(arch="resnet18", image_size=96, eval_resize=96, eval_size=96, epochs=300)
_PHOTOS = dict(arch="resnet18", image_size=128, eval_resize=146, eval_size=128, batch_size=128, epochs=100)
_PHOTOS |= dict(optimizer="adamw", lr=1e-3, lr_exponent=0.5, weight_decay=0.05, warmup_epochs=5)
_IMAGENET = dict(arch="resnet50", image_size=224, eval_resize=256, eval_size=224)
_ADAPT = dict(arch="resnet18", image_size=128, eval_resize=128, eval_size=128, batch_size=64, epochs=4, min_crop=0.3)
_ADAPT |= dict(optimizer="lamb", lr=2e-2, lr_exponent=0.5, weight_decay=0.0, warmup_epochs=0.3, min_steps=100)
_ADAPT |= dict(views=2, trained_blocks=4, freeze_statistics=True, backbone_lr_scale=0.018, spare_norm_and_bias=False)

# MoCo's and lightly's SGD has no warm-up, and decays every parameter.
_PLAIN_SGD = dict(optimizer="sgd", weight_decay=5e-4, spare_norm_and_bias=False, warmup_epochs=0)
_ADAMW = dict(optimizer="adamw", lr=5e-4, weight_decay=0.05)

# What SimCLR's and BYOL's own code does, and Barlow Twins' and VICReg's after them.
_GOOGLE_RESNET = dict(zero_init_residual=True, interpolation="bicubic")
# SimCLR's own code. Its loss is the sum over both directions, where `losses.nt_xent` is their mean.
_SIMCLR_CODE = dict(_GOOGLE_RESNET, loss_weight=2.0, lr_in_momentum=True)
_SIMCLR_CODE |= dict(head_layers=3, head_init_std=0.01, embedding_norm=True, embedding_scale=True)

_SIMSIAM_HEADS = dict(hidden_dim=2048, embedding_dim=2048, embedding_norm=True, predictor_dim=512)
_WIDE_HEAD = dict(hidden_dim=2048, embedding_dim=2048, embedding_bias=False)
_WIDEST_HEAD = dict(head_layers=3, hidden_dim=8192, embedding_dim=8192, embedding_bias=False)

# DINO's own head and schedules, and a smaller head for short runs.
_DINO = dict(head_layers=3, hidden_dim=2048, embedding_dim=256, head_norm=False, head_init_std=0.02, temperature=0.1)
_DINO |= dict(prototypes=65536, teacher_temperature=0.04, frozen_prototype_epochs=1.0, clip_norm=3.0)
_SMALL_DINO = dict(_DINO, head_layers=2, hidden_dim=512, head_norm=True, prototypes=1024, frozen_prototype_epochs=0.25)
_LEJEPA = dict(head_layers=3, hidden_dim=2048, embedding_dim=16, sigreg_weight=0.02, directions=256)
# One mild view, and a linear head, whose width the run takes from the teacher.
_DISTILL: dict[str, Any] = dict(teacher=None, teacher_arch=None, teacher_size=None, head_layers=1)
_DISTILL |= dict(min_crop=0.5, jitter_prob=0.0, gray_prob=0.0)

# fmt: off
RECIPES: dict[tuple[str, str], dict[str, Any]] = {
    # Ours, chosen on held-out training data.
    ("quick", "simclr"): dict(_QUICK, temperature=0.1, embedding_norm=True),
    ("quick", "moco"): dict(_QUICK, temperature=0.1, momentum=0.9, queue_size=1024, bn_groups=8),
    ("quick", "byol"): dict(
        _QUICK, momentum=0.5, hidden_dim=1024, embedding_dim=64, embedding_norm=True, min_crop=0.25),
    ("quick", "simsiam"): dict(
        _QUICK, lr=4e-2, hidden_dim=1024, embedding_dim=64, embedding_norm=True, predictor_dim=1024,
        constant_predictor_lr=True, min_crop=0.3),
    ("quick", "barlow"): dict(_QUICK, embedding_dim=256, embedding_bias=False, redundancy_weight=0.02),
    ("quick", "vicreg"): dict(
        _QUICK, embedding_dim=256, embedding_bias=False, invariance_weight=8.0, variance_weight=25.0,
        covariance_weight=2.0),
    ("quick", "dino"): dict(
        _QUICK | _SMALL_DINO, batch_size=128, lr=1.4e-2, head_layers=1, embedding_dim=64, prototypes=256, min_crop=0.3,
        frozen_prototype_epochs=0.0, teacher_temperature=0.06, momentum=0.9, rising_momentum=True, center_momentum=0.0),
    ("quick", "lejepa"): dict(_QUICK, embedding_dim=64, embedding_norm=True, sigreg_weight=0.035, directions=256),
    ("quick", "dim"): dict(_QUICK, bound="infonce", local_layer=2, hidden_dim=128, embedding_dim=32, min_crop=0.5),
    ("quick", "cpc"): dict(
        arch="quick-audio", sample_rate=8000, window=5120, steps_ahead=6, batch_size=32, epochs=10,
        optimizer="muon", lr=1e-2, lr_exponent=0.5, weight_decay=0.05, warmup_epochs=0.5),

    # Ours: the most accuracy for a second on a CPU, chosen on held-out training data.
    ("fast", "simclr"): dict(
        _QUICK, arch="fast", batch_size=128, epochs=5, lr=1.6e-2, lr_decay="linear", warmup_epochs=0.08, views=3,
        temperature=0.07, head_layers=1, embedding_norm=True),

    # Ours: the most accuracy on CIFAR-10 in half an hour of two cores, chosen on held-out training data.
    ("speedrun", "simclr"): dict(
        _QUICK, arch="speedrun", image_size=16, views=3, batch_size=256, epochs=22, lr=2e-2, lr_decay="linear",
        warmup_epochs=0.42, gray_prob=0.3, temperature=0.07, head_layers=0, embedding_dim=64),

    # Ours, for continuing from pretrained weights. SimCLR's was chosen on held-out training data.
    ("adapt", "simclr"): dict(_ADAPT, temperature=0.5, embedding_norm=True),
    ("adapt", "moco"): dict(_ADAPT, temperature=0.2, momentum=0.9, queue_size=256, bn_groups=4),
    ("adapt", "byol"): dict(_ADAPT, momentum=0.9, hidden_dim=1024, embedding_dim=128, embedding_norm=True),
    ("adapt", "simsiam"): dict(_ADAPT, hidden_dim=1024, embedding_dim=256, embedding_norm=True, predictor_dim=512),
    ("adapt", "barlow"): dict(_ADAPT, embedding_dim=256, embedding_bias=False, redundancy_weight=0.02),
    ("adapt", "vicreg"): dict(_ADAPT, embedding_dim=256, embedding_bias=False, invariance_weight=8.0),
    ("adapt", "dino"): dict(_ADAPT | _SMALL_DINO, momentum=0.9),
    ("adapt", "lejepa"): dict(_ADAPT, embedding_dim=32, sigreg_weight=0.05, directions=128),

    # Ours, for distillation. The first was chosen on held-out training data.
    ("adapt", "distill"): dict(
        _DISTILL, arch="resnet18", image_size=64, eval_resize=64, eval_size=64, batch_size=64, epochs=9, min_steps=150,
        optimizer="lamb", lr=2e-2, lr_exponent=0.5, weight_decay=0.0, warmup_epochs=0.6, spare_norm_and_bias=False,
        backbone_lr_scale=0.2, trained_blocks=6),
    ("quick", "distill"): dict(_QUICK | _DISTILL, batch_size=64, lr=1e-2),
    ("fast", "distill"): dict(
        _QUICK | _DISTILL, arch="fast", image_size=64, eval_resize=64, eval_size=64, batch_size=64, lr=1e-2),
    ("cifar", "distill"): dict(_CIFAR | _DISTILL | _ADAMW, batch_size=128, epochs=100, lr=1e-3, lr_exponent=0.5),
    ("photos", "distill"): dict(_PHOTOS | _DISTILL),

    # google-research/simclr.
    ("cifar", "simclr"): dict(_CIFAR | _SIMCLR_CODE, epochs=1000, lr=2.0, weight_decay=1e-4),
    # facebookresearch/moco, the CIFAR-10 demo with its symmetric loss, which is the sum over both directions.
    ("cifar", "moco"): dict(
        _CIFAR | _PLAIN_SGD, epochs=200, lr=0.06, temperature=0.1, momentum=0.99, queue_size=4096, head_layers=1,
        loss_weight=2.0),
    # lightly's CIFAR-10 benchmark. Its loss is the mean of -cos, a quarter of the paper's.
    ("cifar", "byol"): dict(
        _CIFAR | _PLAIN_SGD, epochs=200, lr=0.24, loss_weight=0.25, momentum=0.99, rising_momentum=False,
        hidden_dim=1024, embedding_dim=256),
    # lightly's CIFAR-10 benchmark too. With `views=4`, the first is its FastSiam.
    ("cifar", "simsiam"): dict(
        _CIFAR | _PLAIN_SGD | _SIMSIAM_HEADS, batch_size=128, epochs=200, lr=0.06, lr_exponent=0.0, min_crop=0.2,
        embedding_scale=True, constant_predictor_lr=False),
    ("cifar", "barlow"): dict(
        _CIFAR | _PLAIN_SGD | _WIDE_HEAD, batch_size=128, epochs=200, lr=0.06, redundancy_weight=0.005),
    # Adapted: solo-learn's head, crops and length, with the paper's optimiser.
    ("cifar", "vicreg"): dict(_CIFAR | _WIDE_HEAD, batch_size=256, epochs=1000, lr=0.3, head_layers=3, min_crop=0.2),
    # Adapted: solo-learn's head and two views, with the paper's optimiser.
    ("cifar", "dino"): dict(
        _CIFAR | _DINO | _ADAMW, batch_size=256, epochs=1000, prototypes=4096, momentum=0.9995, weight_decay=0.04,
        final_weight_decay=0.4),
    # Adapted: the minimal example of rbalestr-lab/lejepa.
    ("cifar", "lejepa"): dict(_CIFAR | _LEJEPA | _ADAMW, batch_size=256, epochs=800, views=4, lr=2e-3),
    # rdevon/DIM: the local term on whole images. The head widths and the epochs are ours.
    ("cifar", "dim"): dict(
        _CIFAR, arch="dcgan", batch_size=64, epochs=200, optimizer="adam", lr=1e-4, lr_exponent=0.5,
        weight_decay=0.0, warmup_epochs=0, min_crop=1.0, flip_prob=0.0, jitter_prob=0.0, gray_prob=0.0,
        embedding_dim=512, lr_decay="none", adam_beta1=0.5),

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
    ("photos", "simsiam"): dict(_PHOTOS | _MOCO_VIEWS | _SIMSIAM_HEADS),
    ("photos", "barlow"): dict(_PHOTOS | _BYOL_VIEWS | _WIDE_HEAD, min_crop=0.2),
    ("photos", "vicreg"): dict(_PHOTOS | _BYOL_VIEWS | _WIDE_HEAD, min_crop=0.2),
    ("photos", "dino"): dict(
        _PHOTOS | _BYOL_VIEWS | _DINO, min_crop=0.4, local_views=4, head_norm=True, prototypes=4096, momentum=0.99),
    ("photos", "lejepa"): dict(_PHOTOS | _LEJEPA_VIEWS | _LEJEPA, local_views=4),

    # google-research/simclr, 100 epochs: lr = 0.075 sqrt(batch).
    # The paper has a head of two layers, and a weight decay of 1e-6.
    ("imagenet", "simclr"): dict(
        _IMAGENET | _SIMCLR_VIEWS | _SIMCLR_CODE, batch_size=4096, epochs=100, lr=4.8, lr_exponent=0.5,
        weight_decay=1e-4, temperature=0.1, hidden_dim=2048),
    # facebookresearch/moco, v2.
    ("imagenet", "moco"): dict(
        _IMAGENET | _MOCO_VIEWS | _PLAIN_SGD, batch_size=256, epochs=200, lr=0.03, weight_decay=1e-4, temperature=0.2,
        momentum=0.999, queue_size=65536, symmetric=False, hidden_dim=2048, head_norm=False),
    # google-deepmind/deepmind-research, 1000 epochs: lr = 0.2 batch / 256.
    ("imagenet", "byol"): dict(
        _IMAGENET | _BYOL_VIEWS | _GOOGLE_RESNET, batch_size=4096, epochs=1000, lr=3.2, weight_decay=1.5e-6,
        momentum=0.996, hidden_dim=4096, embedding_dim=256, embedding_bias=False),
    # facebookresearch/simsiam: lr = 0.05 batch / 256.
    ("imagenet", "simsiam"): dict(
        _IMAGENET | _MOCO_VIEWS | _PLAIN_SGD | _SIMSIAM_HEADS, batch_size=512, epochs=100, lr=0.1, weight_decay=1e-4,
        head_layers=3, zero_init_residual=True),
    # facebookresearch/barlowtwins: lr = 0.2 batch / 256, and 0.0048 batch / 256 for norm layers and biases.
    # Its all-reduce bypasses autograd, so on its 16 GPUs every gradient is a sixteenth of the whole batch's.
    ("imagenet", "barlow"): dict(
        _IMAGENET | _BYOL_VIEWS | _GOOGLE_RESNET | _WIDEST_HEAD, batch_size=2048, epochs=1000, lr=1.6,
        bias_lr_scale=0.024, loss_weight=1 / 16),
    # facebookresearch/vicreg: lr = 0.2 batch / 256.
    ("imagenet", "vicreg"): dict(
        _IMAGENET | _BYOL_VIEWS | _GOOGLE_RESNET | _WIDEST_HEAD, batch_size=2048, epochs=1000, lr=1.6),
    # facebookresearch/dino, ViT-S/16: lr = 0.0005 batch / 256. The teacher's warm-up is that of its longer runs.
    ("imagenet", "dino"): dict(
        _IMAGENET | _BYOL_VIEWS | _DINO | _ADAMW, arch="vit-small", batch_size=512, epochs=100,
        lr=1e-3, weight_decay=0.04, final_weight_decay=0.4, momentum=0.996, first_teacher_temperature=0.04,
        teacher_temperature=0.07, teacher_warmup_epochs=30, min_crop=0.4, local_views=8, local_size=96,
        interpolation="bicubic", decay_tokens=True),
    # Adapted: the views and the loss of rbalestr-lab/lejepa, with its minimal example's head at a width of 512.
    ("imagenet", "lejepa"): dict(
        _IMAGENET | _LEJEPA_VIEWS | _LEJEPA | _ADAMW, batch_size=512, epochs=100, weight_decay=5e-4, embedding_dim=512,
        sigreg_weight=0.05, directions=1024, local_views=6, local_size=98),

    # loeweX/Greedy_InfoMax, trained end to end.
    ("librispeech", "cpc"): dict(
        arch="audio", batch_size=8, epochs=300, optimizer="adam", lr=2e-4, lr_exponent=0.5, weight_decay=0.0,
        warmup_epochs=0, lr_decay="none"),
}
# fmt: on

# iBOT takes DINO's recipes, each with a ViT. The first's other changes were chosen on held-out training data.
_QUICK_VIT = dict(arch="vit-quick", image_size=16, eval_resize=20, eval_size=20, lr=7e-3)
RECIPES["quick", "ibot"] = RECIPES["quick", "dino"] | _QUICK_VIT | dict(teacher_temperature=0.04, momentum=0.97)
RECIPES["cifar", "ibot"] = RECIPES["cifar", "dino"] | dict(arch="vit-tiny", patch_size=4)
RECIPES["photos", "ibot"] = RECIPES["photos", "dino"] | dict(arch="vit-tiny")
RECIPES["adapt", "ibot"] = RECIPES["adapt", "dino"] | dict(arch="vit-small")
RECIPES["imagenet", "ibot"] = RECIPES["imagenet", "dino"] | dict(prototypes=8192)  # the paper's

# What `--optimizer` brings when it is not the recipe's own. The learning rates are for a batch of 256.
OPTIMIZERS: dict[str, dict[str, float]] = {
    "lars": dict(lr=1.0, lr_exponent=1.0, weight_decay=1e-6),
    "sgd": dict(lr=0.06, lr_exponent=1.0, weight_decay=5e-4),
    "adam": dict(lr=1e-3, lr_exponent=0.5, weight_decay=1e-6),
    "adamw": dict(lr=1e-3, lr_exponent=0.5, weight_decay=0.05),
    "lamb": dict(lr=1e-2, lr_exponent=0.5, weight_decay=0.05),
    "muon": dict(lr=1e-2, lr_exponent=0.5, weight_decay=0.05),
}
