"""What Windows and macOS do otherwise, imitated. test_spawn.py has their workers."""

import argparse
import io
import os
import signal
import sys
from pathlib import PureWindowsPath

import pytest
import torch

import compare
import export
import linear_eval
import train
import twoview
import utils
from twoview import cli, commands, flags

from helpers import call, refusal, run, stop_at, write_images


def test_a_hubs_name_survives_being_a_windows_path():
    for name, expected in ("hf:org/name", "hf:org/name"), ("timm:timm/resnet18.a1_in1k", "timm:resnet18.a1_in1k"):
        assert flags.hub_name(str(PureWindowsPath(name))) == expected


@pytest.mark.slow
def test_output_in_cp1252_loses_no_result(tmp_path, monkeypatch):
    data = write_images(tmp_path / "画像", 8)
    (data / "red").rename(data / "赤")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    for seed in 0, 1:
        run("simclr", data, tmp_path / "実験" / str(seed), "--seed", seed)
    call(linear_eval, tmp_path / "実験" / "0", "--mode", "knn", "--workers", 0)
    call(compare, tmp_path / "実験" / "*")  # which Windows' shells do not expand
    for script in train, linear_eval, export, compare:
        with pytest.raises(SystemExit, match="0"):
            call(script, "--help")
    said = written.getvalue().decode("cp1252")
    assert "\\u8d64" in said and "| 0, 1 |" in said


def test_a_file_that_is_open_elsewhere_is_replaced_once_it_is_closed(tmp_path, monkeypatch):
    refusals, replace = [PermissionError(13, "Access is denied")] * 2, os.replace

    def as_on_windows(new, old):
        if refusals:
            raise refusals.pop()
        replace(new, old)

    monkeypatch.setattr(os, "replace", as_on_windows)
    monkeypatch.setattr(sys, "platform", "win32")
    utils.write_atomically(tmp_path / "checkpoint.pt", b"new")
    assert (tmp_path / "checkpoint.pt").read_bytes() == b"new" and not refusals


def test_hints_are_quoted_for_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert utils.command("export.py", r"runs\a", r"my photos\b").endswith(r'export.py runs\a "my photos\b"')


def test_without_unix_signals_ctrl_c_saves(photos, tmp_path, monkeypatch):
    for name in "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGCHLD":
        monkeypatch.delattr(signal, name, raising=False)
    with stop_at(2, signal.SIGINT), pytest.raises(SystemExit, match="130"):
        run("simclr", photos, tmp_path)
    assert torch.load(tmp_path / "checkpoint.pt")["step"] == 2


def test_apples_gpu_is_accepted_where_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.mps, "device_count", lambda: 0)
    assert "finds 0" in refusal(utils.pick_device, "mps")
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    assert utils.pick_device("mps") == utils.pick_device("mps:0") == torch.device("mps", 0)
    assert utils.pick_precision("auto", torch.device("mps", 0)) == "fp32"


def test_a_process_under_torchrun_may_name_its_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_RANK", "3")
    options = cli.parse_keywords(commands.evaluation_parser(), device=torch.device("cuda", 3))
    assert utils.pick_device(options.device) == utils.pick_device("cuda") == torch.device("cuda", 3)
    assert "finds 8" in refusal(utils.pick_device, "cuda:8") and "cuda:N" in refusal(utils.pick_device, "gpu")


def test_loading_reseeds_no_gpu_and_keeps_the_programs_safe_globals(checkpoint, monkeypatch):
    seeded = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeded.append)
    with torch.serialization.safe_globals([argparse.Namespace]):
        twoview.load(checkpoint)
        assert not seeded and argparse.Namespace in torch.serialization.get_safe_globals()


@pytest.mark.parametrize(("cores", "processes", "workers"), [(16, 1, 16), (96, 8, 12), (2, 8, 1), (256, 1, 32)])
def test_the_workers_follow_the_cores_of_a_process(cores, processes, workers, monkeypatch):
    monkeypatch.setattr(utils, "usable_cores", lambda: cores)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    assert train.build_parser().get_default("workers") == workers
