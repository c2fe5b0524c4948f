"""Scientific and medical files give the pixels of their 8-bit copies, or a message that names the cause."""

import json
import struct
import sys
import tracemalloc
import zlib
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

import augment
import export
import linear_eval
import train
import twoview
from twoview import full_config
from twoview.data.audio import read_sound
from twoview.data.images import DecodeOptions
from twoview.data.survey import find_pixel_range
from twoview.data.unreadable import UnreadableError

from helpers import call, flags, garments, random_image, refusal, run, save_image
from package_helpers import load, names

KINDS = {
    "twelve-bit.png": lambda x: (x * (4095 / 255)).round().astype("u2"),
    "ten-bit.pgm": lambda x: (x * (1023 / 255)).round().astype("u2"),
    "float-255.tif": lambda x: x.astype("f4"),
    "kelvin.tif": lambda x: (x / 255 * 40 + 280).astype("f4"),
    "signed.tif": lambda x: x.astype("i4") * 8 - 1024,
    "z-scored.tif": lambda x: ((x - 73.0) / 90).astype("f4"),
}


@pytest.fixture(scope="module")
def dim_and_bright():
    """(class, gray pixels) for 20 images of each of three classes. Half are dim, and must stay so."""
    chosen = [(label, x) for label in (4, 5, 8) for x in garments(label)[:20]]
    return [(label, x // (1 + i % 2)) for i, (label, x) in enumerate(chosen)]


def write(folder, dim_and_bright, convert=np.copy, suffix="png"):
    for i, (label, pixels) in enumerate(dim_and_bright):
        save_image(folder / ("test" if i % 5 == 0 else "train") / str(label) / f"{i}.{suffix}", convert(pixels))
    return folder


def read(path, **options):
    return np.asarray(DecodeOptions(**options).rgb(path)).astype(int)


@pytest.mark.parametrize("kind", KINDS)
def test_files_of_high_bit_depth_have_the_contrast_of_their_8_bit_copies(kind, dim_and_bright, tmp_path, capsys):
    wide = load(write(tmp_path / "wide", dim_and_bright, KINDS[kind], kind[-3:]))
    for items in wide.train, wide.test:
        clean = np.stack([dim_and_bright[int(Path(name).stem)][1] for name in names(items)])
        assert (items.pixels.numpy() == clean[:, None]).all()
    assert (len(wide.train), len(wide.test)) == (48, 12)
    assert "warning" not in capsys.readouterr().err


def test_a_fill_value_hot_pixels_and_nan_do_not_set_the_range():
    values = np.random.default_rng(0).uniform(280, 320, 100_000)
    values[:30_000], values[30_000:30_010], values[30_010:30_020] = -9999, np.linspace(5e3, 6e4, 10), np.nan
    assert find_pixel_range(values) == pytest.approx((280, 320), abs=0.1)
    assert find_pixel_range(np.array([0] * 9999 + [4000])) == (0, 4000)


@pytest.mark.slow
def test_the_range_travels_with_the_run_the_classifier_and_the_export(dim_and_bright, tmp_path, capsys):
    clean, kelvin = (
        write(tmp_path / "clean", dim_and_bright),
        write(tmp_path / "k", dim_and_bright, KINDS["kelvin.tif"], "tif"),
    )
    saved = run("simclr", kelvin, tmp_path / "run")
    assert saved["config"]["pixel_range"] == (280, 320) and capsys.readouterr().err.count("pixel range") == 1
    torch.testing.assert_close(saved["model"], run("simclr", clean, tmp_path / "clean-run")["model"], rtol=0, atol=0)
    call(linear_eval, tmp_path / "run", "--save", tmp_path / "classifier.pt")
    call(export, tmp_path / "classifier.pt", "--weights", tmp_path / "w.pt")
    assert json.loads((tmp_path / "w.json").read_text())["pixel_range"] == [280, 320]

    dim = write(
        tmp_path / "dim", dim_and_bright[1:2], KINDS["kelvin.tif"], "tif"
    )  # alone, it would get a range of its own
    call(export, tmp_path / "w.pt", "--embeddings", tmp_path / "e.npz", "--data", dim, "--device", "cpu")
    model = twoview.load(tmp_path / "w.pt", device="cpu")
    expected = model.embed(Image.fromarray(dim_and_bright[1][1]))
    np.testing.assert_allclose(np.load(tmp_path / "e.npz")["embeddings"], expected, atol=1e-5)
    np.testing.assert_allclose(model.embed(dim.rglob("*.tif")), expected, atol=1e-5)

    other_units = write(tmp_path / "f", dim_and_bright, KINDS["signed.tif"], "tif")
    assert "outside the model's pixel range of 280 to 320" in refusal(
        call, linear_eval, tmp_path / "run", "--data", other_units
    )
    assert run("simclr", dim.parent / "k", tmp_path / "more", "--init", tmp_path / "run")["config"]["found_pixel_range"]


@pytest.mark.slow
def test_a_given_range_stays_with_the_model_on_other_data(dim_and_bright, tmp_path):
    first, other = (write(tmp_path / name, dim_and_bright, KINDS["twelve-bit.png"]) for name in ("first", "other"))
    run("simclr", first, tmp_path / "run", "--pixel-range", 100, 3000, "--max-steps", 1)
    for flag in "--init", "--like":
        saved = run("simclr", other, tmp_path / flag, flag, tmp_path / "run", "--max-steps", 1)
        assert saved["config"]["pixel_range"] == (100, 3000)


def test_a_model_without_a_range_refuses_files_that_need_one(checkpoint, dim_and_bright, tmp_path):
    folder = write(tmp_path / "data", dim_and_bright[:4], KINDS["twelve-bit.png"])
    words = [checkpoint, "--embeddings", tmp_path / "e.npz", "--data", folder, "--device", "cpu"]
    assert "add --pixel-range 0 4095" in refusal(call, export, *words)
    for image in (path := next(folder.rglob("*.png"))), Image.open(path):
        assert "pixel_range=" in refusal(twoview.load(checkpoint).embed, image)
    call(export, *words, "--pixel-range", 0, 4095)
    alone = [
        twoview.load(checkpoint, device="cpu", pixel_range=(0, 4095)).embed(folder / name)
        for name in np.load(tmp_path / "e.npz")["paths"]
    ]
    np.testing.assert_allclose(np.concatenate(alone), np.load(tmp_path / "e.npz")["embeddings"], atol=1e-5)


def test_16_bit_colour_that_pillow_has_cut_is_refused(checkpoint, tmp_path):
    levels = np.random.default_rng(0).integers(256, size=(32, 32, 3))
    pytest.importorskip("tifffile").imwrite(tmp_path / "a.tif", (levels * 4).astype("u2"), photometric="rgb")
    model = twoview.load(checkpoint, device="cpu", pixel_range=(0, 1020))
    for image in Image.open(tmp_path / "a.tif"), Image.open(tmp_path / "a.tif").convert("RGB"):
        assert "pass its path" in refusal(model.embed, image)
    for image in levels.astype("u1"), Image.open(save_image(tmp_path / "8-bit.png", levels.astype("u1"))):
        np.testing.assert_allclose(model.embed(image), model.embed(tmp_path / "a.tif"), atol=1e-5)


def test_heic_photos_are_read_or_their_extra_is_named(tmp_path, monkeypatch):
    image = random_image(np.random.default_rng(0))
    image.save(tmp_path / "a.jpg")
    (tmp_path / "b.HEIC").touch()
    with mock.patch.dict(sys.modules, pillow_heif=None):
        assert "pip install pillow-heif" in refusal(load, tmp_path)
    pytest.importorskip("pillow_heif").from_pillow(image).save(tmp_path / "b.HEIC", quality=100)
    jpeg, heic = load(tmp_path).train.pixels.float()
    assert (jpeg - heic).abs().mean() < 6


def test_the_flag_sets_the_range(dim_and_bright, tmp_path, capsys):
    folder = write(tmp_path / "data", dim_and_bright, KINDS["twelve-bit.png"])
    assert run("simclr", folder, tmp_path / "a", "--pixel-range", -5, 65535)["config"]["pixel_range"] == (-5, 65535)
    assert "lose contrast" in capsys.readouterr().err
    assert "lower value first" in refusal(train.main, flags("simclr", folder, tmp_path / "b", "--pixel-range", 9, 9))


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("dtype", ["i1", "u2", ">u2", "i2", ">i2", "u4", ">i4", "f4", ">f4", "rgb u2", "rgb >u2"])
def test_every_sample_type_of_a_tiff_keeps_its_values(dtype, compression, tmp_path):
    colour, kind = dtype.startswith("rgb"), np.dtype(dtype.split()[-1])
    low = {"i": -128, "f": -128, "u": 300 if kind.itemsize == 2 else 2**31 - 100}[kind.kind]
    levels = np.random.default_rng(0).integers(256, size=(5, 7, 3) if colour else (5, 7))
    options = {"compression": compression, "photometric": "rgb" if colour else "minisblack"}
    pytest.importorskip("tifffile").imwrite(tmp_path / "a.tif", (levels + low).astype(kind), **options)
    assert (read(tmp_path / "a.tif", pixel_range=(low, low + 255)) == np.atleast_3d(levels)).all()


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("dtype", "channels", "planes"),
    [(">u4", 1, False), ("u1", 2, True), ("u1", 3, True), ("u2", 3, True), (">u2", 4, True), ("u2", 2, False)],
)
def test_a_rare_layout_of_a_tiff_is_right_or_refused(dtype, channels, planes, compression, tmp_path):
    """Which of them Pillow opens depends on its version."""
    low, has_alpha = {"u1": 0, ">u4": 2**31 - 100}.get(dtype, 300), channels % 2 == 0
    levels = np.random.default_rng(0).integers(256, size=(5, 7, channels - has_alpha))
    values = np.dstack([levels + low, *[np.full((5, 7), np.iinfo(dtype).max)] * has_alpha]).astype(dtype)
    options = {"photometric": "rgb" if channels > 2 else "minisblack", "extrasamples": [2] if has_alpha else None}
    options |= {"compression": compression, "planarconfig": "separate" if planes else None}
    values = values.transpose(2, 0, 1) if planes else values.squeeze()
    pytest.importorskip("tifffile").imwrite(tmp_path / "a.tif", values, **options)
    try:
        assert (read(tmp_path / "a.tif", pixel_range=(low, low + 255)) == levels).all()
    except UnreadableError:
        assert (dtype, channels) != ("u1", 3)


def test_a_16_bit_colour_png_keeps_its_low_bytes(tmp_path):
    levels = np.random.default_rng(0).integers(256, size=(4, 5, 3))
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels * 4)
    with open(tmp_path / "a.png", "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for name, content in (b"IHDR", struct.pack(">II5B", 5, 4, 16, 2, 0, 0, 0)), (b"IDAT", zlib.compress(rows)):
            PngImagePlugin.putchunk(file, name, content)
        PngImagePlugin.putchunk(file, b"IEND")
    assert (read(tmp_path / "a.png", pixel_range=(0, 1020)) == levels).all()


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_a_turned_gray_tiff_is_upright(dtype, dim_and_bright, tmp_path):
    upright = np.pad(dim_and_bright[0][1], ((0, 0), (6, 6)))
    Image.fromarray(np.rot90(upright).astype(dtype)).save(tmp_path / "a.tif", tiffinfo={274: 6})
    assert (read(tmp_path / "a.tif", pixel_range=(0, 255)) == upright[:, :, None]).all()


def test_a_fourth_channel_gets_a_warning_and_can_be_ignored(dim_and_bright, tmp_path, capsys):
    x = dim_and_bright[0][1]
    Image.fromarray(np.dstack([x, x, x, np.where(x > 0, 255, 0).astype("u1")])).save(tmp_path / "cut-out.png")
    load(tmp_path)
    assert "warning" not in capsys.readouterr().err
    Image.fromarray(np.dstack([x, x, x, x // 2])).save(tmp_path / "a.tif")
    load(tmp_path)
    assert "a.tif has a fourth channel" in (said := capsys.readouterr().err) and "--ignore-alpha" in said
    assert (read(tmp_path / "a.tif", ignore_alpha=True) == x[:, :, None]).all()


def test_white_is_zero_and_what_cannot_be_read_is_named(tmp_path, capsys):
    imwrite, path = pytest.importorskip("tifffile").imwrite, tmp_path / "a.tif"
    imwrite(path, np.array([[0, 65535]], "u2"), photometric="miniswhite")
    assert read(path, pixel_range=(0, 65535))[0, :, 0].tolist() == [255, 0]
    for values, options, named in [
        (np.zeros((6, 7, 5), "u1"), {"photometric": "minisblack", "planarconfig": "contig"}, "other channels than RGB"),
        (np.zeros((6, 7), "f8"), {}, "64 bits"),
        (np.zeros((5, 6, 7), "u1"), {"photometric": "minisblack"}, "5 pages"),
        (np.zeros((3, 6, 7), "u2"), {"photometric": "rgb", "planarconfig": "separate"}, "separate planes"),
    ]:
        imwrite(path, values, **options)
        with pytest.raises(UnreadableError, match=named):
            read(path)
    imwrite(path, np.zeros((6, 7, 4), "u1"), photometric="rgb", extrasamples=[0])
    load(tmp_path)
    assert "extra channel" in capsys.readouterr().err


def test_every_format_of_pillow_is_read_and_every_other_file_is_counted(dim_and_bright, tmp_path, capsys):
    suffixes = ["pgm", "ppm", "jp2", "jpe", "gif", "avif", "tga"]
    for suffix in suffixes:
        Image.fromarray(dim_and_bright[0][1]).convert("RGB").save(tmp_path / f"a.{suffix}", quality=100)
    for name in "a.DNG", "b.dng", "notes.txt", "README":
        (tmp_path / name).touch()
    images = load(tmp_path).train.pixels
    assert len(images) == len(suffixes) and abs(images.numpy().astype(int) - dim_and_bright[0][1]).max() < 4
    assert "2 .dng, 1 without a suffix, 1 .txt" in capsys.readouterr().err


def test_compressed_sounds_are_read(tmp_path):
    soundfile, tone = pytest.importorskip("soundfile"), 0.5 * np.sin(np.arange(16000) / 5)
    for name, kind in ("a.mp3", "MP3"), ("a.ogg", "OGG"), ("a.aif", "AIFF"):
        soundfile.write(tmp_path / name, tone, 16000, format=kind)
    split = load(tmp_path, full_config.resolve("cpc")).train
    loudness = [read_sound(split.read(row), 8000, 2000, 0.5).std() for row in range(len(split))]
    assert loudness == pytest.approx([tone.std()] * 3, rel=0.1)


@pytest.mark.slow
def test_a_long_recording_is_read_in_blocks_that_cover_it(tmp_path):
    samples = np.linspace(0, 1, 8000 * 1200, dtype="f4")
    pytest.importorskip("soundfile").write(tmp_path / "long.wav", samples, 8000)
    split, total, count = load(tmp_path, full_config.resolve("cpc")).train, 0, 0
    tracemalloc.start()
    for (pieces, lengths), _ in split.plain_batches(full_config.resolve("cpc", window=1600), torch.device("cpu"), 0):
        total, count = total + pieces.sum().item(), count + lengths.sum().item()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < samples.nbytes / 2 and count == pytest.approx(len(samples), rel=1e-4)
    assert total / count == pytest.approx(0.5, abs=1e-3)


def test_a_thin_strip_is_cut_before_it_is_resized(monkeypatch):
    strip, sizes, resize = np.zeros((1, 30_000, 3), "u1"), [], Image.Image.resize
    strip[:, 14_990:15_010] = 255
    items = load([strip]).train
    monkeypatch.setattr(
        Image.Image, "resize", lambda self, size, *more: sizes.append(size) or resize(self, size, *more)
    )
    (square,), _ = next(items.plain_batches(full_config.resolve(recipe="imagenet"), torch.device("cpu"), 0))
    assert max(max(sizes)) <= 8 * 256 and square.min() > 2  # white


def test_views_reach_the_ends_of_a_long_image():
    images = torch.zeros(400, 3, 10, 100, dtype=torch.uint8)
    images[:, 0, :, :5] = images[:, 2, :, -5:] = 255
    policy = replace(full_config.resolve(jitter_prob=0.0, gray_prob=0.0).view_policies()[0], size=8)
    views = augment.make_view(images, policy, augment.draw(policy, np.random.default_rng(0), 400))
    assert (views[:, 0].amax(dim=(1, 2)) > 0).sum() > 5 and (views[:, 2].amax(dim=(1, 2)) > 0).sum() > 5


@pytest.mark.slow
def test_eval_whole_sees_a_class_at_the_edge_of_tall_images(checkpoint, tmp_path, capsys):
    rng = np.random.default_rng(0)
    for label, end in ("top", slice(15)), ("bottom", slice(-15, None)):
        (tmp_path / "tall" / label).mkdir(parents=True)
        for i in range(20):
            pixels = np.zeros((120, 32, 3), "u1")
            pixels[end, :, int(label == "top")] = rng.integers(256, size=(3, 8)).repeat(5, axis=0).repeat(4, axis=1)
            Image.fromarray(pixels).save(tmp_path / "tall" / label / f"{i}.png")
    call(linear_eval, checkpoint, "--data", tmp_path / "tall", "--json")
    said = capsys.readouterr()
    assert json.loads(said.out)["top1"] == 50 and "--eval-whole" in said.err
    call(linear_eval, checkpoint, "--data", tmp_path / "tall", "--json", "--eval-whole", "--save", tmp_path / "c.pt")
    said = capsys.readouterr()
    assert json.loads(said.out)["top1"] == 100 and "--eval-whole" not in said.err
    assert twoview.load(tmp_path / "c.pt").predict(sorted(tmp_path.glob("tall/*/0.png"))) == ["bottom", "top"]


@pytest.mark.slow
def test_a_run_on_tall_images_evaluates_them_whole(tmp_path, evaluate):
    rng = np.random.default_rng(0)
    for i in range(40):
        pixels = np.zeros((120, 32, 3), "u1")
        pixels[slice(15) if i % 2 else slice(-15, None), :, i % 2] = (
            rng.integers(256, size=(3, 8)).repeat(5, axis=0).repeat(4, axis=1)
        )
        save_image(tmp_path / "tall" / str(i % 2) / f"{i}.png", pixels)
    run("simclr", tmp_path / "tall", tmp_path / "run", "--max-steps", 1)
    assert evaluate(tmp_path / "run")["top1"] == 100 > evaluate(tmp_path / "run", "--no-eval-whole")["top1"]


def test_a_flac_with_no_length_is_skipped_by_name_and_a_long_recording_fills_an_epoch(tmp_path, capsys):
    soundfile, tone = pytest.importorskip("soundfile"), 0.1 * np.sin(np.arange(16_500) / 5)
    (folder := tmp_path / "data").mkdir()
    for i in range(3):
        soundfile.write(folder / f"{i}.flac", tone * (i + 1), 8000)
    saved = run("cpc", folder, tmp_path / "run", "--max-steps", 1)  # in windows of 1,600 samples
    assert saved["data_fingerprint"].startswith("30 items")
    content = bytearray((folder / "0.flac").read_bytes())
    content[22:26] = bytes(4)  # the count of samples, which a streaming encoder leaves at 0
    (folder / "0.flac").write_bytes(content)
    call(export, tmp_path / "run", "--embeddings", tmp_path / "e.npz", "--data", folder, "--workers", 0)
    assert np.load(tmp_path / "e.npz")["paths"].tolist() == ["1.flac", "2.flac"] and "0.flac" in capsys.readouterr().err


def test_a_new_run_must_be_told_what_a_fourth_channel_is(tmp_path):
    for i, x in enumerate(garments(4)[:16]):
        save_image(tmp_path / "data" / f"{i}.png", np.dstack([x, x, x, x // 2 + 1]))
    assert "--no-ignore-alpha" in refusal(train.main, flags("simclr", tmp_path / "data", tmp_path / "run"))
    assert run("simclr", tmp_path / "data", tmp_path / "run", "--no-ignore-alpha", "--max-steps", 1)["step"] == 1
