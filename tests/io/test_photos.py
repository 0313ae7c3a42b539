"""Photos of every format, files of several pictures, and folders."""

import os
import subprocess
import sys

import numpy as np
import pillow_avif  # noqa: F401
import pillow_heif
import pytest
from PIL import Image, ImageOps, TiffImagePlugin

from token_adapter.cli.console import short_errors
from token_adapter.errors import InputError
from token_adapter.io import pixels
from token_adapter.io.media import read_frames
from token_adapter.io.photos import (
    PACKAGED_PHOTOS,
    as_pixels,
    find_photos,
    opened,
    photo_size,
    read_photo,
    read_segment_ids,
    segment_id_image,
)

NOISE = np.random.RandomState(0).randint(256, size=(24, 36, 4), dtype=np.uint8)
RGB = NOISE[..., :3]
SMOOTH = Image.fromarray(RGB[:2, :3]).resize((96, 64), Image.Resampling.BILINEAR)
GREYS = [Image.new("RGB", (32, 24), (shade,) * 3) for shade in (40, 120, 200)]


def save(picture, path, kind=None, **options):
    if kind == "HEIF":  # not through Pillow, so that the product has to add the format itself
        file = pillow_heif.from_pillow(picture)
        for other in options.get("append_images", []):
            file.add_from_pillow(other)
        file.save(path, quality=90)
    else:
        picture.save(path, kind, **options)
    return path


@pytest.mark.parametrize("kind", ["JPEG", "HEIF", "AVIF", "WEBP", "JPEG2000", "BMP"])
def test_the_contents_say_what_a_file_is(tmp_path, kind):
    path = save(SMOOTH, tmp_path / "download", kind)
    assert find_photos([tmp_path]) == [path] and photo_size(path) == (64, 96)
    assert np.abs(read_photo(path) - np.int16(SMOOTH)).mean() < 4


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif"])
def test_every_orientation_is_undone_once(tmp_path, name, orientation):
    picture = Image.fromarray(RGB)
    picture.getexif()[0x0112] = orientation
    picture.save(tmp_path / name, exif=picture.getexif(), lossless=True)
    upright = np.asarray(ImageOps.exif_transpose(picture))
    assert np.array_equal(read_photo(tmp_path / name), upright)
    assert photo_size(tmp_path / name) == upright.shape[:2]


@pytest.mark.parametrize("kind", ["JPEG", "HEIF", "AVIF"])
def test_a_phones_portrait_is_upright(tmp_path, kind):
    sideways = SMOOTH.transpose(Image.Transpose.ROTATE_90)
    sideways.getexif()[0x0112] = 6
    pillow_heif.register_heif_opener()  # whose writer records the turn as a camera does
    sideways.save(path := tmp_path / "a", kind, exif=sideways.getexif().tobytes())
    assert photo_size(path) == (64, 96) and np.abs(read_photo(path) - np.int16(SMOOTH)).mean() < 4


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
@pytest.mark.parametrize("band", [NOISE[..., 3], 40 + NOISE[..., 3] // 3])
def test_a_fourth_band_is_no_transparency(tmp_path, name, band):
    Image.fromarray(np.dstack([RGB, band])).save(tmp_path / name)
    assert np.array_equal(read_photo(tmp_path / name), RGB)


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_transparency_lies_on_white(tmp_path, name, monkeypatch):
    monkeypatch.setattr(pixels, "BAND", 200)  # five rows at a time
    cut_out = np.dstack([RGB, np.tile(np.uint8([0] * 20 + [128] + [255] * 15), (24, 1))])
    for stored in (cut_out, NOISE * np.uint8([0, 0, 0, 1])):  # the second is ink alone
        Image.fromarray(stored).save(tmp_path / name)
        alpha = stored[..., 3:] / 255
        expected = alpha * stored[..., :3] + 255 * (1 - alpha)
        assert np.abs(read_photo(tmp_path / name) - expected).max() <= 1


def test_a_transparent_colour_of_a_palette_is_white(tmp_path):
    GREYS[0].quantize().save(tmp_path / "a.png", transparency=0)
    assert (read_photo(tmp_path / "a.png") == 255).all()


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF", "TIFF", "HEIF"])
def test_every_page_and_frame_is_read(tmp_path, kind):
    more = {"save_all": True, "append_images": GREYS[1:], "duration": [100, 300, 50]}
    path = save(GREYS[0], tmp_path / "a", kind, **more)
    read = [(frame.read().mean(), frame.number, frame.time) for frame in read_frames(path)]
    means, numbers, times = zip(*read, strict=True)
    assert means == pytest.approx((40, 120, 200), abs=2) and numbers == (0, 1, 2)
    assert times == ((None,) * 3 if kind in ("TIFF", "HEIF") else pytest.approx((0, 0.1, 0.4)))
    with pytest.raises(InputError, match="3 pages or frames"):
        as_pixels(path)


def test_previews_and_gain_maps_are_no_pages(tmp_path):
    GREYS[1].save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=GREYS[2:])
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tif", new=True) as file:
        for picture, is_preview in zip(GREYS, (1, 0, 1), strict=True):
            picture.save(file, "TIFF", tiffinfo={254: is_preview})
            file.newFrame()
    for path in tmp_path.iterdir():
        assert [(one.number, one.read().mean()) for one in read_frames(path)] == [(None, 120)]
    GREYS[0].save(tmp_path / "a.nef", "TIFF", tiffinfo={254: 1})
    with pytest.raises(InputError, match="only a preview"):
        read_photo(tmp_path / "a.nef")


@pytest.mark.parametrize("kind", ["HEIF", "AVIF", "WEBP", "TIFF", "GIF"])
def test_a_cut_file_is_an_error(tmp_path, kind):
    data = save(SMOOTH, tmp_path / "a", kind).read_bytes()
    (tmp_path / "a").write_bytes(data[: len(data) * 3 // 4])
    with pytest.raises(InputError, match="cannot read"):
        [frame.read() for frame in read_frames(tmp_path / "a")]


def test_a_folder_follows_links_and_counts_what_it_leaves_out(tmp_path, capsys):
    folder, elsewhere = tmp_path / "photos", tmp_path / "elsewhere"
    for path in (folder / "a.jfif", folder / ".thumbnails/a.png", elsewhere / "b.png"):
        path.parent.mkdir(exist_ok=True)
        GREYS[0].save(path)
    (folder / "linked").symlink_to(elsewhere)
    (elsewhere / "back").symlink_to(folder)
    (folder / "empty.jpg").touch()
    (folder / "notes.txt").write_text("P.S.")
    os.mkfifo(folder / "pipe")
    found = [path.relative_to(folder).as_posix() for path in find_photos([folder])]
    assert found == ["a.jfif", "empty.jpg", "linked/b.png"]
    assert capsys.readouterr().err == (
        "left out: 1 hidden ('.thumbnails'); 1 linked twice ('back'); "
        "2 other than single photos ('notes.txt', ...)\n"
    )
    assert len(find_photos([PACKAGED_PHOTOS])) == 8 and not capsys.readouterr().err


def test_pillows_guard_stays_on_while_a_photo_is_read_and_only_a_command_lifts_it(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit := SMOOTH.width * SMOOTH.height)
    path = save(SMOOTH, tmp_path / "a.png")
    with opened(path):
        assert limit == Image.MAX_IMAGE_PIXELS
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(InputError, match=r"a\.png.*MAX_IMAGE_PIXELS"):
        read_photo(path)
    with short_errors():
        assert np.array_equal(read_photo(path), SMOOTH)
    assert Image.MAX_IMAGE_PIXELS == 10


def test_importing_and_reading_leave_pillows_guard_as_it_was(tmp_path):
    script = """
import sys, PIL.Image
usual = PIL.Image.MAX_IMAGE_PIXELS
from token_adapter.io.photos import read_photo
read_photo(sys.argv[1])
assert PIL.Image.MAX_IMAGE_PIXELS == usual
"""
    subprocess.run([sys.executable, "-c", script, save(SMOOTH, tmp_path / "a.png")], check=True)


def test_segment_ids_are_red_then_green_then_blue(tmp_path):
    ids = (RGB.astype(np.int64) @ [1, 256, 65536]).T
    segment_id_image(ids).save(tmp_path / "a.png")
    assert np.array_equal(Image.open(tmp_path / "a.png"), RGB.swapaxes(0, 1))
    assert np.array_equal(read_segment_ids(tmp_path / "a.png"), ids)
