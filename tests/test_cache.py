"""The cache of decoded images saves work, and changes nothing else."""

import errno
import os
import shutil
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import export
import linear_eval
import train
from twoview import console
from twoview.data import cache, identity, sources
from twoview.data.cache import ImageCache
from twoview.data.images import DecodeOptions, read_image
from twoview.data.unreadable import UnreadableError

from helpers import assert_identical, call, random_image, run, write_images


@pytest.fixture(autouse=True)
def folder(tmp_path_factory, monkeypatch):
    """An empty cache, which takes files that have only just been written."""
    monkeypatch.setenv("TWOVIEW_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(cache, "_SETTLING_SECONDS", 0)
    monkeypatch.setattr(cache, "_SPARE_BYTES", 0)
    return ImageCache().folder


@pytest.fixture
def decoded(monkeypatch):
    """How often this process decodes each file."""
    counts = Counter()

    def counting(path, *how):
        counts[path] += 1
        return read_image(path, *how)

    monkeypatch.setattr("twoview.data.images.read_image", counting)
    return counts


def photo(path, seed=0, size=(400, 300), **options):
    random_image(np.random.default_rng(seed), size=size).save(path, **options)
    return str(path)


def read(path, least_side=1000, gigabytes=1, **options):
    return ImageCache(gigabytes).read(path, least_side, DecodeOptions(**options))


def kept(folder):
    return list(folder.glob("*.pixels"))


def test_each_reduction_of_a_turned_jpeg_is_decoded_once(tmp_path, decoded):
    (exif := Image.Exif())[274] = 6
    path, sides = photo(tmp_path / "a.jpg", exif=exif), [20, 37, 37.5, 75, 76, 150, 151, 300, 1000]
    expected = [np.asarray(read_image(path, side)) for side in sides]
    decoded.clear()
    for side, pixels in 2 * list(zip(sides, expected, strict=True)):
        np.testing.assert_array_equal(read(path, side), pixels)
    assert decoded[path] == len({pixels.shape for pixels in expected}) == 4


def test_other_options_get_other_pixels(tmp_path):
    Image.fromarray(np.full((8, 8), 1000, np.uint16)).save(path := str(tmp_path / "a.png"))
    assert [read(path, pixel_range=(0, high)).max() for high in (1000, 5000, 1000)] == [255, 51, 255]


def test_a_changed_file_is_read_anew_though_its_size_and_date_are_kept(tmp_path):
    before, size = read(path := photo(tmp_path / "a.bmp")), os.stat(tmp_path / "a.bmp")
    while os.stat(path).st_ctime_ns == size.st_ctime_ns:  # until the clock has ticked, which settling waits for
        photo(path, seed=1)
        os.utime(path, ns=(size.st_atime_ns, size.st_mtime_ns))
    assert os.stat(path).st_size == size.st_size and not np.array_equal(read(path), before)
    os.remove(path)
    with pytest.raises(UnreadableError, match="No such file"):
        read(path)


def test_a_file_that_may_still_change_unnoticed_is_not_kept(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLING_SECONDS", 3600)
    read(photo(tmp_path / "a.png"))
    assert not kept(folder)


def test_a_kept_image_warns_as_its_file_does(tmp_path, decoded, capsys):
    Image.new("RGBA", (8, 8), (10, 20, 30, 99)).save(path := str(tmp_path / "a.png"))
    for _ in range(2):
        console.already_warned.clear()
        read(path)
        assert f"{path} has a fourth channel" in capsys.readouterr().err
    assert decoded[path] == 1


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: bytes(len(b)), lambda b: b[:-9] + b[:9]])
def test_a_damaged_entry_is_made_again(damage, tmp_path, folder, decoded):
    expected = read(path := photo(tmp_path / "a.png"))
    (entry,) = kept(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    np.testing.assert_array_equal([read(path), read(path)], [expected, expected])
    assert decoded[path] == 2


@pytest.mark.parametrize(
    "trouble",
    [
        mock.patch("os.replace", side_effect=OSError(errno.ENOSPC, "full")),  # this leaves what a kill would
        mock.patch("pathlib.Path.mkdir", side_effect=PermissionError()),
        mock.patch("shutil.disk_usage", return_value=SimpleNamespace(free=1000)),
    ],
)
def test_with_no_room_on_the_disk_an_image_streams(trouble, tmp_path, decoded):
    expected = np.asarray(Image.open(path := photo(tmp_path / "a.png")))
    with trouble:
        np.testing.assert_array_equal([read(path), read(path)], [expected, expected])
    np.testing.assert_array_equal([read(path), read(path)], [expected, expected])
    assert decoded[path] == 3


def test_processes_share_one_budget(tmp_path, folder):
    paths = [photo(tmp_path / f"{i}.bmp", i) for i in range(24)]  # of 360 kB
    with ProcessPoolExecutor(3) as pool:
        list(pool.map(partial(read, gigabytes=0.004), paths))
    for path in paths:  # in case the processes were spawned, and waited for the files to settle
        read(path, gigabytes=0.004)
    assert len(kept(folder)) == 11 and sum(entry.stat().st_size for entry in kept(folder)) <= 4e6


def test_a_new_command_frees_half_of_the_budget_and_keeps_what_was_used_last(tmp_path, folder, decoded):
    paths = [photo(tmp_path / f"{i}.bmp", i) for i in range(17)]
    for path in paths[:11]:
        read(path, gigabytes=0.004)
    for entry in kept(folder):
        os.utime(entry, (0, 0))
    for path in paths[:5]:
        read(path, gigabytes=0.004)
    ImageCache(0.004).make_room()
    assert len(kept(folder)) == 5
    for path in 2 * [*paths[:5], *paths[11:]]:
        read(path, gigabytes=0.004)
    assert set(decoded.values()) == {1}


def test_a_run_is_the_same_with_the_cache_off_small_cold_or_warm(photos, tmp_path, folder):
    def weights(name, *more):
        return run("simclr", photos, tmp_path / name, "--max-steps", 7, *more)["model"]

    files, expected = sorted(photos.rglob("*")), weights("off", "--cache-gb", 0)
    assert not folder.exists()
    assert_identical(weights("small", "--cache-gb", 1e-4), expected)
    assert 0 < len(kept(folder)) < 20
    shutil.rmtree(folder)
    assert_identical(weights("cold", "--workers", 2), expected)
    assert_identical(weights("warm"), expected)
    assert sorted(photos.rglob("*")) == files


def test_training_the_monitor_and_evaluation_share_what_they_decode(photos, tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(
        "twoview.data.sources.hold_if_small", lambda split, cache: split
    )  # which looks at the first files
    run("simclr", photos, tmp_path, "--max-steps", 7, "--eval-every", 1)
    call(linear_eval, tmp_path, "--mode", "knn", "--workers", 0, "--device", "cpu")
    call(export, tmp_path, "--data", photos, "--embeddings", tmp_path / "e.npz", "--workers", 0, "--device", "cpu")
    assert len(decoded) == 63 and set(decoded.values()) == {2}  # for its identity, and for its pixels


def test_the_check_before_training_leaves_room_for_the_training_images(tmp_path, folder):
    for i in range(40):
        (tmp_path / "data" / str(i % 2)).mkdir(parents=True, exist_ok=True)
        photo(tmp_path / "data" / str(i % 2) / f"{i}.jpg", i, (512, 512))  # 16 kB for training, 52 kB for the monitor
    run("simclr", tmp_path / "data", tmp_path / "run", "--eval-every", 2, "--cache-gb", 0.0015)
    assert (
        sum(12_000 < entry.stat().st_size < 20_000 and b"3]" in entry.read_bytes()[:40] for entry in kept(folder)) == 32
    )


def test_an_image_that_another_program_let_through_truncated_is_not_served(tmp_path):
    os.truncate(path := photo(tmp_path / "a.jpg"), 3000)
    with mock.patch("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True):
        read(path)
    with pytest.raises(UnreadableError, match="truncated"):
        read(path)


def test_a_run_lists_each_folder_once(tmp_path, monkeypatch):
    data, listed, scandir = write_images(tmp_path / "data", 6), Counter(), os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.update([str(path)]) or scandir(path))
    words = ["--data", data, "--eval-data", data, "--arch", "quick", "--batch-size", 4, "--max-steps", 1]
    call(train, *words, "--device", "cpu", "--out", tmp_path / "run")
    assert [count for path, count in listed.items() if path.startswith(str(data.resolve()))] == [1] * 4


def test_a_read_only_cache_still_serves(tmp_path, decoded):
    first = read(path := photo(tmp_path / "a.jpg"))
    with mock.patch("os.utime", side_effect=OSError(errno.EROFS, "Read-only file system")):
        np.testing.assert_array_equal(read(path), first)
    assert decoded[path] == 1


def test_a_run_says_where_the_images_go_or_why_they_cannot(photos, folder, tmp_path, monkeypatch, capsys):
    cached = run("simclr", photos, tmp_path / "cached", "--cache-gb", 2)
    assert f"kept in {folder}, up to --cache-gb 2\n" in capsys.readouterr().err
    (tmp_path / "file").touch()
    monkeypatch.setenv("TWOVIEW_CACHE", str(tmp_path / "file"))
    assert_identical(run("simclr", photos, tmp_path / "streamed")["model"], cached["model"])
    said = capsys.readouterr()
    assert "Not a directory): set TWOVIEW_CACHE" in said.err and "are kept in" not in said.err


def test_export_says_where_images_go_and_follows_the_xdg_convention(checkpoint, photos, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("TWOVIEW_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    call(export, checkpoint, "--data", photos, "--embeddings", tmp_path / "e.npz", "--workers", 0)
    folder = tmp_path / "twoview" / "decoded"
    assert f"kept in {folder}" in capsys.readouterr().err and len(kept(folder)) == 63


def test_a_new_file_costs_only_its_own_chunk_of_identities(tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(identity, "_CHUNK", 4)
    paths = [photo(tmp_path / f"{i:03}.png", i, (8, 8)) for i in range(100)]
    first = identity.identify(paths[1:], DecodeOptions(), ImageCache(), 0)
    decoded.clear()
    assert (identity.identify(paths, DecodeOptions(), ImageCache(), 0)[1:] == first).all() and 0 < len(decoded) < 60


def test_a_held_split_is_decoded_once_and_again_when_a_file_changes(tmp_path, decoded):
    def held(**options):
        decoded.clear()
        return sources.load(str(tmp_path), holdout=0, **options).train.images

    write_images(tmp_path, 4)
    expected, paths = held(cache_gb=0), sorted(tmp_path.glob("*/*.png"))
    assert_identical([held(), held()], [expected] * 2)
    assert str(paths[-1]) not in decoded
    photo(paths[-1], size=(32, 32))
    np.testing.assert_array_equal(held()[-1].permute(1, 2, 0), Image.open(paths[-1]))
    paths[-1].write_bytes(b"broken")
    assert len(held()) == len(held()) == 11
