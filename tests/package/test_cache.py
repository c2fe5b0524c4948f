"""The cache of decoded images saves work, and changes nothing else."""

import errno
import os
import shutil
import time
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
from twoview.data import records
from twoview.data.cache import Cache
from twoview.data.images import DecodeOptions
from twoview.data.readers import Reader
from twoview.data.survey import with_range
from twoview.data.unreadable import UnreadableError

from helpers import assert_identical, call, random_image, refusal, run, slow, stop_at, write_images, write_table
from package_helpers import load

NOW = time.time


@pytest.fixture(autouse=True)
def folder(tmp_path_factory, monkeypatch):
    """An empty cache on a large disk, and a clock by which every file is a minute old."""
    monkeypatch.setenv("TWOVIEW_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**12))
    monkeypatch.setattr(time, "time", lambda: NOW() + 60)
    return Cache().folder


@pytest.fixture
def decodings(monkeypatch):
    """Says how many images this process has decoded since it was last asked."""
    monkeypatch.setattr(Image, "open", opening := mock.Mock(wraps=Image.open))

    def count():
        since = opening.call_count
        opening.reset_mock()
        return since

    return count


def photo(path, seed=0, size=(400, 300), **options):
    """Saves one, and returns its pixels."""
    (image := random_image(np.random.default_rng(seed), size=size)).save(path, **options)
    return np.asarray(image)


def files_in(data, gigabytes=1):
    return Reader(cache=Cache(gigabytes)).read(data)


def read(items, row=0):
    return items.image(row, least_side=1000)


def kept(folder):
    return [path for path in folder.glob("*.npy") if path.is_file()]


def test_each_reduction_of_a_turned_jpeg_is_decoded_once(tmp_path, decodings):
    (exif := Image.Exif())[274] = 6
    photo(tmp_path / "a.jpg", exif=exif)
    items, sides = files_in(tmp_path), [20, 37, 37.5, 75, 76, 150, 151, 300, 1000]
    expected = [np.asarray(DecodeOptions().rgb(tmp_path / "a.jpg", side)) for side in sides]
    decodings()
    for side, pixels in 2 * list(zip(sides, expected, strict=True)):
        np.testing.assert_array_equal(items.image(0, side), pixels)
    assert decodings() == len({pixels.shape for pixels in expected}) == 4


def test_another_pixel_range_gets_other_pixels(tmp_path):
    Image.fromarray(np.full((8, 8), 1000, np.uint16)).save(tmp_path / "a.png")
    assert [read(with_range(files_in(tmp_path), (0, high))).max() for high in (1000, 5000, 1000)] == [255, 51, 255]


def test_a_changed_file_is_read_anew_though_its_size_and_date_are_kept(tmp_path):
    before, stat = photo(path := tmp_path / "a.bmp"), path.stat()
    np.testing.assert_array_equal(read(items := files_in(tmp_path)), before)
    while path.stat().st_ctime_ns == stat.st_ctime_ns:  # until the clock has ticked
        after = photo(path, seed=1)
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size
    np.testing.assert_array_equal([read(items), read(files_in(tmp_path))], [after, after])
    path.unlink()
    with pytest.raises(UnreadableError, match="No such file"):
        read(items)


def test_a_file_that_changes_within_one_tick_of_a_coarse_clock_is_read_anew(tmp_path, monkeypatch):
    before, stat, real_stat = photo(path := tmp_path / "a.bmp"), path.stat(), os.stat
    monkeypatch.setattr(time, "time", lambda: stat.st_ctime + 1)
    monkeypatch.setattr(os, "stat", lambda file, **more: stat if str(file) == str(path) else real_stat(file, **more))
    np.testing.assert_array_equal(read(files_in(tmp_path)), before)
    after = photo(path, seed=1)
    np.testing.assert_array_equal(read(files_in(tmp_path)), after)


def test_a_cached_image_warns_as_its_file_does(tmp_path, decodings, capsys):
    Image.new("RGBA", (8, 8), (10, 20, 30, 99)).save(tmp_path / "a.png")
    for is_cold in True, False:
        load(tmp_path)
        assert "a.png has a fourth channel" in capsys.readouterr().err and bool(decodings()) == is_cold


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: bytes(len(b)), lambda b: b[:999] + b[:-999]]
)
def test_a_damaged_entry_is_made_again(damage, tmp_path, folder, decodings):
    expected = photo(tmp_path / "a.bmp")
    read(items := files_in(tmp_path))
    (entry,) = kept(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    decodings()
    np.testing.assert_array_equal([read(items), read(items)], [expected, expected])
    assert decodings() == 1


@pytest.mark.parametrize(
    "trouble",
    [
        mock.patch("os.replace", side_effect=OSError(errno.ENOSPC, "full")),  # this leaves what a kill would
        mock.patch("pathlib.Path.mkdir", side_effect=PermissionError()),
        mock.patch("shutil.disk_usage", return_value=SimpleNamespace(free=1000)),
    ],
)
def test_with_no_room_on_the_disk_an_image_streams(trouble, tmp_path, decodings):
    expected = photo(tmp_path / "a.bmp")
    with trouble:
        items = files_in(tmp_path)
        decodings()
        np.testing.assert_array_equal([read(items), read(items)], [expected, expected])
    assert decodings() == 2
    np.testing.assert_array_equal([read(items), read(items)], [expected, expected])
    assert decodings() == 1


@pytest.mark.slow
def test_processes_share_one_budget(tmp_path, folder):
    for i in range(24):
        photo(tmp_path / f"{i}.bmp", i)  # of 360 kB
    with ProcessPoolExecutor(3) as pool:
        list(pool.map(partial(read, files_in(tmp_path, gigabytes=0.004)), range(24)))
    assert len(kept(folder)) == 5  # every fifth fits in half of the budget


def test_a_new_command_frees_half_of_the_budget_and_keeps_what_was_used_last(tmp_path, folder, decodings):
    for i in range(17):
        photo(tmp_path / f"{i}.bmp", i)
    items = files_in(tmp_path)
    for row in range(11):
        read(items, row)
    for entry in kept(folder):
        os.utime(entry, (0, 0))
    for row in range(5):
        read(items, row)
    decodings()
    items = files_in(tmp_path, gigabytes=0.004)
    assert len(kept(folder)) == 5
    for row in range(6):
        read(items, row)
    assert decodings() == 1


@pytest.mark.slow
def test_a_run_is_the_same_with_the_cache_off_small_cold_warm_or_unusable(photos, tmp_path, folder, capsys):
    def check(name, *more):
        assert_identical(run("simclr", photos, tmp_path / name, "--max-steps", 4, *more)["model"], expected)
        return capsys.readouterr().err

    files = sorted(photos.rglob("*"))
    expected = run("simclr", photos, tmp_path / "off", "--max-steps", 4, "--cache-gb", 0)["model"]
    assert not folder.exists()
    check("small", "--cache-gb", 2e-4)
    assert 0 < len(kept(folder)) < 20
    shutil.rmtree(folder)
    check("cold", "--workers", 2)
    assert f"The cache is {folder}, with --cache-gb 2\n" in check("warm", "--cache-gb", 2)
    shutil.rmtree(folder.parent)
    folder.parent.touch()
    said = check("unusable")
    assert "Not a directory): set TWOVIEW_CACHE" in said and "The cache is" not in said
    assert sorted(photos.rglob("*")) == files


def test_training_decodes_an_image_once_and_evaluation_keeps_no_pixels(photos, tmp_path, folder, decodings):
    run("simclr", photos, tmp_path, "--max-steps", 7)
    assert decodings() == 63 + 48  # for its record, and for its pixels
    before = {entry for entry in kept(folder) if entry.parent == folder}
    call(linear_eval, tmp_path, "--mode", "knn", "--workers", 0, "--device", "cpu")
    assert decodings() == 15 and {entry for entry in kept(folder) if entry.parent == folder} == before
    call(export, tmp_path, "--data", photos, "--embeddings", tmp_path / "e.npz", "--workers", 0, "--device", "cpu")
    assert decodings() == 0  # it has their features


@pytest.mark.parametrize("source", ["a folder", slow("a table")])
def test_a_requeued_run_and_a_fraction_of_the_labels_open_only_what_they_use(
    source, tmp_path, folder, decodings, evaluate
):
    """On another node: the cache is empty, and the data is a copy that has kept its times."""
    data = write_images(tmp_path / "data", 40, mixed_sizes=True)
    Image.open(data / "red" / "0.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(data / "red" / "mirrored.png")
    write_table(data / "all.csv", "path,label", [(x.relative_to(data), x.parent.name) for x in data.glob("*/*.png")])
    data, moved = (each if source == "a folder" else each / "all.csv" for each in (data, tmp_path / "moved"))
    unbroken = run("simclr", data, tmp_path / "unbroken")
    with stop_at(2), pytest.raises(SystemExit):
        run("simclr", data, tmp_path / "run")
    shutil.copytree(tmp_path / "data", tmp_path / "moved")
    shutil.rmtree(folder)

    decodings()
    assert_identical(run("simclr", moved, tmp_path / "run", "--resume")["model"], unbroken["model"])
    assert decodings() <= 16 + 1
    result = evaluate(tmp_path / "run", "--label-fraction", 0.1, "--cache-gb", 0)
    assert decodings() == result["n_train"] + result["n_test"] < 40
    (tmp_path / "run" / "records.npz").write_text("damaged")
    assert evaluate(tmp_path / "run", "--label-fraction", 0.1, "--cache-gb", 0) == result and decodings() > 121


def test_a_runs_records_do_not_hide_an_edit_of_the_same_size(tmp_path):
    for i in range(20):
        photo(tmp_path / f"{i}.bmp", i, (100 + i, 100))
    with stop_at(1), pytest.raises(SystemExit):
        run("simclr", tmp_path, tmp_path / "run")
    photo(tmp_path / "0.bmp", 99, (100, 100))
    assert "--data has changed" in refusal(run, "simclr", tmp_path, tmp_path / "run", "--resume")


def test_of_a_huge_folder_no_file_is_looked_at_but_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("twoview.data.readers._MAX_EXAMINED", 100)
    photo(first := tmp_path / "0.png", size=(8, 8))
    for i in range(1, 2000):
        os.link(first, tmp_path / f"{i}.png")
    monkeypatch.setattr(os, "stat", stat := mock.Mock(wraps=os.stat))
    assert len(Reader().read(tmp_path)) == 2000 and stat.call_count < 1000


@pytest.mark.slow
def test_the_check_before_training_leaves_room_for_the_training_images(tmp_path, folder):
    for i in range(40):
        (tmp_path / "data" / str(i % 2)).mkdir(parents=True, exist_ok=True)
        photo(tmp_path / "data" / str(i % 2) / f"{i}.jpg", i, (512, 512))
    run("simclr", tmp_path / "data", tmp_path / "run", "--eval-every", 2, "--cache-gb", 0.0015)
    sizes = Counter(entry.stat().st_size // 1000 for entry in kept(folder))
    assert sizes[12] == 32 and sizes[49] > 0  # kB: at 64 px for training, and at 128 px for the monitor


def test_an_image_that_another_program_let_through_truncated_is_not_served(tmp_path):
    photo(tmp_path / "a.jpg")
    os.truncate(tmp_path / "a.jpg", 3000)
    with mock.patch("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True):
        read(files_in(tmp_path))
    with pytest.raises(UnreadableError, match="truncated"):
        read(files_in(tmp_path))


def test_a_run_lists_each_folder_once(tmp_path, monkeypatch):
    data, listed, scandir = write_images(tmp_path / "data", 6), Counter(), os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.update([str(path)]) or scandir(path))
    words = ["--data", data, "--eval-data", data, "--arch", "quick", "--batch-size", 4, "--max-steps", 1]
    call(train, *words, "--device", "cpu", "--out", tmp_path / "run")
    assert [count for path, count in listed.items() if path.startswith(str(data.resolve()))] == [1] * 4


def test_a_read_only_cache_still_serves(tmp_path, decodings):
    expected = photo(tmp_path / "a.bmp")
    read(files_in(tmp_path))
    decodings()
    with mock.patch("os.utime", side_effect=OSError(errno.EROFS, "Read-only file system")):
        np.testing.assert_array_equal(read(files_in(tmp_path)), expected)
    assert decodings() == 0


@pytest.mark.slow
def test_export_says_where_images_go_and_follows_the_xdg_convention(checkpoint, photos, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("TWOVIEW_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    call(export, checkpoint, "--data", photos, "--embeddings", tmp_path / "e.npz", "--workers", 0)
    folder = tmp_path / "twoview" / "decoded"
    assert f"The cache is {folder}" in capsys.readouterr().err and any(folder.rglob("*.npy"))


def test_a_new_file_is_the_only_one_that_is_read_for_its_record(tmp_path, decodings):
    before = files_in(write_images(tmp_path, 4)).records
    photo(tmp_path / "blue" / "00.png")
    decodings()
    assert np.isin(before["id"], files_in(tmp_path).records["id"]).all() and decodings() == 1


def test_images_in_memory_are_decoded_once_and_again_when_a_file_changes(tmp_path, decodings):
    def pixels(**options):
        return load(tmp_path, holdout=0, **options).train.pixels

    last = sorted(write_images(tmp_path, 4).glob("*/*.png"))[-1]
    assert_identical(pixels(), expected := pixels(cache_gb=0))
    decodings()
    assert_identical(pixels(), expected)
    assert decodings() == 0
    changed = photo(last, size=(32, 32))
    np.testing.assert_array_equal(pixels()[-1].permute(1, 2, 0), changed)
    last.write_bytes(b"broken")
    assert len(pixels()) == len(pixels()) == 11


def test_features_take_the_place_of_decoded_images_and_go_last():
    cache, computed = Cache(0.001), []

    def features(keys):
        def compute(rows):
            computed.extend(rows)
            yield rows, 1.0

        cache.cached_rows("features", np.array(keys), np.zeros((len(keys), 1000), np.float32), compute)

    def fill_with_images():
        for number in range(300):
            cache.cached(number, lambda: np.zeros(4000, np.uint8), keep_if=len)

    for first in 1, 21:
        fill_with_images()
        features(range(first, first + 20))
    fill_with_images()
    cache.make_room()
    features(range(1, 41))
    assert len(computed) == 40


@pytest.mark.skipif(not hasattr(os, "seteuid"), reason="needs Unix's permissions")
def test_a_cache_that_another_user_made_is_done_without(folder):
    def compute(rows):
        yield rows, 7.0

    Cache().cached_rows("features", np.array([1, 2]), results := np.zeros(2), compute)
    user = os.geteuid()
    folder.chmod(0)
    os.seteuid(user or 65534)  # root may read anything
    try:
        Cache().make_room()
        Cache().announce()
        assert Cache().cached_rows("features", np.array([1, 2]), results := np.zeros(2), compute).all()
    finally:
        os.seteuid(user)
        folder.chmod(0o700)
    assert results.tolist() == [7, 7]


def test_a_runs_records_do_not_remember_an_error_that_has_passed(images, tmp_path, evaluate):
    read = records.read_or_nothing
    with mock.patch.object(records, "read_or_nothing", lambda x: b"" if x.endswith("test/red/0.png") else read(x)):
        run("simclr", images, tmp_path, "--cache-gb", 0)
    assert evaluate(tmp_path, "--mode", "knn")["n_test"] == 15
