"""A file as people really save it gives the same image, or sound, as a clean one."""

import numpy as np
import pytest
from PIL import Image

from twoview.data.audio import read_sound
from twoview.data.images import DecodeOptions
from twoview.data.unreadable import UnreadableError

from helpers import random_image


def pixels(path):
    return np.asarray(DecodeOptions(pixel_range=(0, 65535)).rgb(path)).astype(int)


@pytest.fixture
def clean():
    return random_image(np.random.default_rng(0), size=(24, 16))


@pytest.mark.parametrize(
    ("name", "mode", "options", "tolerance"),
    [
        ("a.png", "RGB", {}, 0),
        ("a.png", "RGBA", {}, 0),
        ("a.bmp", "RGB", {}, 0),
        ("a.tiff", "CMYK", {}, 0),
        ("a.webp", "RGB", {"lossless": True}, 0),
        ("a.jpg", "RGB", {"quality": 100, "subsampling": 0, "progressive": True}, 4),
        ("a.jpg", "CMYK", {"quality": 100, "subsampling": 0}, 4),
        ("really-a-png.jpg", "RGB", {"format": "png"}, 0),
    ],
)
def test_colour_formats(clean, tmp_path, name, mode, options, tolerance):
    clean.convert(mode).save(tmp_path / name, **options)
    assert abs(pixels(tmp_path / name) - np.asarray(clean)).max() <= tolerance


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_gray_palette_and_16_bit(tmp_path, name):
    gray = np.array([[0, 64, 128, 255]], dtype=np.uint8)
    eight = Image.fromarray(gray)
    for image in eight, eight.convert("P"), eight.convert("LA"), Image.fromarray(gray.astype(np.uint16) * 257):
        image.save(tmp_path / name)
        assert (pixels(tmp_path / name) == gray[:, :, None]).all(), image.mode
    Image.fromarray(np.full((2, 2), 32768, dtype=np.uint16)).save(tmp_path / name)
    assert (pixels(tmp_path / name) == 128).all()


def test_what_is_transparent_is_white_whatever_colour_hides_there(tmp_path):
    Image.fromarray(np.array([[[9, 9, 9, 0], [0, 0, 200, 255]]], dtype=np.uint8)).save(tmp_path / "a.png")
    assert pixels(tmp_path / "a.png").tolist() == [[[255, 255, 255], [0, 0, 200]]]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tiff", "a.webp"])
def test_exif_rotation_is_applied_once(clean, tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    clean.save(tmp_path / name, exif=exif, **({} if name == "a.tiff" else {"quality": 100}))
    assert pixels(tmp_path / name).shape == (24, 16, 3)
    assert abs(pixels(tmp_path / name) - np.rot90(np.asarray(clean), -1)).mean() < 4


def test_broken_files_are_named(tmp_path):
    random_image(np.random.default_rng(0), size=(300, 300)).save(tmp_path / "whole.jpg")
    whole = (tmp_path / "whole.jpg").read_bytes()
    for name, content in {"cut.jpg": whole[: len(whole) // 2], "empty.jpg": b"", "page.png": b"<html>"}.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(UnreadableError, match=name):
            pixels(tmp_path / name)


def test_a_huge_image_is_refused_before_it_is_decoded(tmp_path):
    Image.new("1", (12_000, 11_000)).save(tmp_path / "huge.png")
    (tmp_path / "huge.png").write_bytes((tmp_path / "huge.png").read_bytes()[:200])  # only the header is left to read
    with pytest.raises(UnreadableError, match=r"huge.png: 12000 x 11000 is past the limit"):
        pixels(tmp_path / "huge.png")


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels"),
    [("a.wav", 8000, "PCM_16", 1), ("a.wav", 44100, "PCM_24", 2), ("a.wav", 11025, "PCM_U8", 1),
     ("a.wav", 4000, "FLOAT", 1), ("ü.flac", 48000, "PCM_24", 6)],
)  # fmt: skip
def test_any_rate_depth_and_channel_count_gives_the_same_sound(tmp_path, name, rate, subtype, channels):
    soundfile = pytest.importorskip("soundfile")

    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / name, tone(rate)[:, None].repeat(channels, axis=1), rate, subtype)
    sound = read_sound(str(tmp_path / name), 8000)
    assert sound.shape == (8000,) and abs(sound - tone(8000))[200:-200].max() < 0.02
    assert len(read_sound(str(tmp_path / name), 8000, window=1000, position=0.999)) == 1000


def test_broken_and_empty_sounds_are_named(tmp_path):
    pytest.importorskip("soundfile").write(tmp_path / "empty.wav", np.zeros(0), 8000)
    (tmp_path / "text.flac").write_text("no sound")
    for name in "empty.wav", "text.flac":
        with pytest.raises(UnreadableError, match=name):
            read_sound(str(tmp_path / name), 8000)
