"""A fork's change works, or is refused by name. Runs with other settings or other code are never pooled."""

import json
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import compare
import config
import models
import train
from recipes import RECIPES
from run import digest
from twoview import full_config, tables
from twoview.training import code, full_run

from helpers import ROOT, assert_identical, call, flags, importing_from, in_float64, refusal, run, stop_at
from package_helpers import of_recipe


@pytest.fixture(autouse=True)
def forgotten_afterwards():
    with mock.patch.dict(RECIPES), mock.patch.dict(models.METHODS), mock.patch.dict(config.PARENTS):
        RECIPES["quick", "mine"] = RECIPES["quick", "simclr"]
        yield


def in_micro_batches(forward, size):
    class Mine(models.SimCLR, name="mine"):
        pass

    Mine.forward = forward
    c = full_config.resolve("mine", arch="vit-quick", batch_size=8, micro_batch_size=size)
    return full_run.build(c, torch.device("cpu"), "fp32")[0]


def test_micro_batches_apply_to_a_mask_and_to_tokens():
    def forward(self, views):
        _, grid = self.encoder.backbone.tokens(views[0], mask=views[0][:, 0, ::4, ::4] > 0)
        return grid.sin().mean() + self.encoder.backbone(views[1], views[1][:, 0, ::4, ::4] > 0).sin().mean()

    with in_float64():
        views, gradients, sizes = list(torch.randn(2, 8, 3, 8, 8)), [], set()
        for size in None, 2:
            backbone = (model := in_micro_batches(forward, size)).encoder.backbone
            backbone.blocks.register_forward_pre_hook(lambda _, inputs: sizes.add(len(inputs[0])))
            sizes.clear()
            gradients.append(torch.autograd.grad(model(views), list(backbone.parameters())))
            assert sizes == {size or 8}
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("forward", "named"),
    [
        (
            lambda self, views: self.encoder.backbone.patch_embed(views[0]),
            "cannot reach the backbone's patch_embed.proj",
        ),
        (lambda self, views: self.encoder.backbone(views[0], torch.ones(1, 2, 2).bool()), "cannot split ViT"),
    ],
)
def test_what_micro_batches_cannot_split_is_refused_by_name(forward, named):
    assert named in refusal(in_micro_batches(forward, 2), list(torch.randn(2, 8, 3, 8, 8)))


@pytest.mark.parametrize("made_in", ["__init__", "after_step"])
def test_a_second_optimiser_is_kept_or_refused(made_in, images, tmp_path):
    class Mine(models.SimCLR, name="mine"):
        keeps = True

        def __init__(self, *args):
            super().__init__(*args)
            self.second = self.make() if made_in == "__init__" else None

        def make(self):
            self.apart = [nn.PReLU()]
            second = torch.optim.Adam(self.apart[0].parameters(), lr=0.01)
            if self.keeps:
                self.keep(layer=self.apart[0], second=second)
            return second

        def after_step(self, progress):
            self.second = self.second or self.make()
            self.apart[0].weight.square().sum().backward()
            self.second.step()
            self.second.zero_grad()

    unbroken = run("mine", images, tmp_path / "unbroken")
    with stop_at(2), pytest.raises(SystemExit):
        run("mine", images, tmp_path / "broken")
    resumed = run("mine", images, tmp_path / "broken", "--resume")
    assert_identical(*((x["kept"]["layer"], x["kept"]["second"]["state"]) for x in (resumed, unbroken)))
    Mine.keeps = False
    assert "Adam, would not be saved" in refusal(train.main, flags("mine", images, tmp_path / "lost"))


def rows_of(capsys, *runs):
    capsys.readouterr()
    call(compare, *runs)
    table, notes = capsys.readouterr().out.split("\n\n", 1)
    header, _, *rows = ([cell.strip() for cell in line[2:-2].split(" | ")] for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows], notes


def test_a_setting_that_no_recipe_names_gets_a_warning_and_its_own_row(images, tmp_path, capsys):
    class Mine(models.SimCLR, name="mine"):
        @classmethod
        def from_config(cls, config, backbone):
            return cls(models.build_encoder(config, backbone), config.momentum)

    for seed, more in enumerate([[], ["--momentum", 0.5], ["--momentum", 0.5]]):
        run("mine", images, tmp_path / str(seed), "--seed", seed, "--max-steps", 1, *more)
    assert "--momentum is not a setting of mine" in capsys.readouterr().err
    rows, _ = rows_of(capsys, *sorted(tmp_path.iterdir()))
    assert [(row["momentum"], row["seeds"]) for row in rows] == [("", "0"), ("0.5", "1, 2")]
    of_recipe("mine", queue_size=9)
    assert "--queue-size is not a setting of mine" in capsys.readouterr().err


def test_a_method_with_no_file_is_known_by_its_code():
    hashes = []
    for factor in 1, 1, 2:
        source = f"def loss(x): return {factor} * x.sum()\n"
        source += "class Mine(models.SimCLR, name='mine'):\n  def forward(self, v): return loss(v[0])"
        exec(source, {"models": models, "__name__": "a_notebook"})
        hashes.append(digest(code.in_use({}, models.METHODS["mine"](nn.Identity(), 0.1), None)))
    assert hashes[0] == hashes[1] != hashes[2]


def test_earlier_releases_runs_pool_with_each_other_alone(checkpoint, tmp_path, capsys):
    for seed in 1, 2:
        saved = torch.load(shutil.copytree(checkpoint.parent, tmp_path / str(seed)) / "checkpoint.pt")
        del saved["code"], saved["package_code"]
        saved["config"] |= {"seed": seed, "queue_size": seed}
        torch.save(saved, tmp_path / str(seed) / "checkpoint.pt")
    rows, _ = rows_of(capsys, checkpoint.parent, tmp_path / "1", tmp_path / "2")
    assert [(row["code"], row["seeds"]) for row in rows] == [
        (torch.load(checkpoint)["code"], "0"),
        ("unrecorded", "1, 2"),
    ]
    assert rows[1]["first run"] == tables.escaped((tmp_path / "1").as_posix())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_run_records_its_code_and_nothing_else_of_the_users(checkpoint, images, tmp_path, capsys):
    def git(*words):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *who, *words], cwd=fork, text=True).strip()

    def trained(out, *more):
        with importing_from(fork), mock.patch.object(sys, "dont_write_bytecode", True):
            exec(f"import train; train.main({flags('simclr', images, tmp_path / out, *more)})", {})
        return json.loads((tmp_path / out / "code.json").read_text())

    shutil.copytree(ROOT / "twoview", (fork := tmp_path / "fork") / "twoview")
    for file in ROOT.glob("*.py"):
        shutil.copy(file, fork)
    copied = trained("copied")
    assert copied["commit"] is None and copied["hash"] == torch.load(checkpoint)["code"]

    (fork / "private.py").write_text("")
    git("init", "-q"), git("add", "."), git("commit", "-qm", "first")
    (fork / "private.py").write_text("a secret")
    (fork / "notes.txt").write_text("a secret")
    (fork / "losses.py").write_text((fork / "losses.py").read_text("utf-8") + "EDITED = 1\n", "utf-8")
    (fork / "twoview" / "files.py").write_text((fork / "twoview" / "files.py").read_text("utf-8") + "ADDED = 1\n")
    config_text = (fork / "config.py").read_text("utf-8")
    new_setting = '    sharpness: float = _method(1.0, _POSITIVE, "named by no recipe")\n# fmt: on'
    (fork / "config.py").write_text(config_text.replace("# fmt: on", new_setting), "utf-8")
    edited = trained("edited", "--seed", 1)
    trained("sharper", "--seed", 2, "--sharpness", 2)
    difference = (tmp_path / "edited" / "code.diff").read_text("utf-8")
    assert edited["commit"] == git("rev-parse", "HEAD") and "not a setting" not in capsys.readouterr().err
    assert "+EDITED" in difference and "+ADDED" in difference
    assert not any(word in difference + json.dumps(edited) for word in ("secret", "private", str(tmp_path)))

    with stop_at(2), pytest.raises(SystemExit):
        run("simclr", images, tmp_path / "resumed", "--seed", 3)
    assert trained("resumed", "--seed", 3, "--resume")["hash"] == copied["hash"]
    assert "goes on with other code" in capsys.readouterr().err and (tmp_path / "resumed" / "code-2.diff").exists()

    rows, notes = rows_of(capsys, *(tmp_path / name for name in ("copied", "edited", "sharper", "resumed")))
    assert [row["sharpness"] for row in rows] == ["", "1", "2", "1"]
    assert [row["code"].partition("+")[0] for row in rows] == [
        copied["hash"],
        *[edited["hash"]] * 2,
        f"{copied['hash']}, then {edited['hash']}",
    ]
    assert "config.py, losses.py" in notes


def test_the_packages_hash_is_the_same_from_a_command_and_from_python():
    import twoview.api  # noqa: F401

    with mock.patch.dict(sys.modules, {"twoview.api": None}):
        of_a_command = code.of_the_package(None)
    assert code.of_the_package(None) == of_a_command != digest({})
