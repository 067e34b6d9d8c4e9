import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from scoresteer.datamodules.samples.images import decode, encode, fit, pixels_of, read_image
from scoresteer.datamodules.samples.unreadable import BadSample
from scoresteer.errors import UserError
from tests.data.helpers import picture, saved

CLEAN = picture()
GREY = CLEAN.convert("L")
DEEP = Image.fromarray(np.array(GREY).astype(np.uint16) * 257)


def difference(data, clean):
    pixels, expected = decode(data).pixels, np.atleast_3d(clean)
    assert pixels.shape == expected.shape
    return np.abs(pixels.astype(int) - expected).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 5: "TRANSPOSE", 6: "ROTATE_90", 8: "ROTATE_270"}.items(),
)
def test_exif_orientation_is_applied(kind, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(CLEAN.transpose(Image.Transpose[stored]), kind, exif=exif)
    assert difference(data, CLEAN) < 5
    assert decode(data).extension is None


@pytest.mark.parametrize(
    ("data", "clean", "tolerance"),
    [
        pytest.param(saved(CLEAN.convert("CMYK"), "JPEG", quality=98), CLEAN, 1.5, id="cmyk-jpeg"),
        pytest.param(saved(CLEAN.convert("CMYK"), "TIFF"), CLEAN, 0, id="cmyk-tiff"),
        pytest.param(saved(DEEP), GREY, 0, id="16-bit-png"),
        pytest.param(saved(DEEP, "TIFF"), GREY, 0, id="16-bit-tiff"),
        pytest.param(saved(DEEP, "PPM"), GREY, 0, id="16-bit-pgm"),
        pytest.param(saved(Image.fromarray(np.array(GREY, "f") / 255), "TIFF"), GREY, 0, id="float"),
        pytest.param(saved(CLEAN.quantize()), CLEAN.quantize().convert("RGB"), 0, id="palette"),
        pytest.param(saved(GREY, "GIF"), GREY, 0, id="grey-palette"),
        pytest.param(saved(CLEAN.convert("RGBA")), CLEAN, 0, id="opaque-alpha"),
        pytest.param(saved(GREY.convert("LA")), GREY, 0, id="grey-alpha"),
        pytest.param(
            saved(CLEAN, "JPEG", progressive=True, quality=98, subsampling=0), CLEAN, 1.5, id="progressive"
        ),
        pytest.param(saved(CLEAN, "BMP"), CLEAN, 0, id="bmp"),
    ],
)
def test_any_encoding_gives_the_clean_pixels(data, clean, tolerance):
    assert difference(data, clean) <= tolerance


def test_transparency_lies_on_white():
    image = Image.fromarray(np.array([[[200, 0, 0, 0], [0, 0, 0, 128], [9, 8, 7, 255]]], np.uint8))
    assert decode(saved(image)).pixels.tolist() == [[[255, 255, 255], [127, 127, 127], [9, 8, 7]]]


@pytest.mark.parametrize("image", [CLEAN, GREY])
def test_the_fast_jpeg_path_equals_pillow(image):
    data = saved(image, "JPEG")
    assert difference(data, Image.open(io.BytesIO(data))) == 0


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("size", [(16, 16), (30, 10), (100, 200), (400, 400)])
def test_resizing_matches_pillows_central_crop(kind, size):
    data = saved(picture(1, 300, 400), kind)
    expected = ImageOps.fit(Image.open(io.BytesIO(data)), size[::-1], Image.Resampling.BICUBIC)
    assert np.abs(pixels_of(data, (3, *size)).astype(int) - np.array(expected)).mean() < 1


def test_resizing_is_antialiased():
    stripes = np.tile(np.array([0, 255], np.uint8), (90, 45))[..., None]
    assert np.abs(fit(stripes, (10, 10)).astype(int) - 128).max() < 12


@pytest.mark.parametrize("side", [8, 160])
@pytest.mark.parametrize("channels", [1, 3])
def test_lossless_encodings_round_trip(side, channels):
    pixels = np.random.default_rng(0).integers(256, size=(side, side, channels), dtype=np.uint8)
    assert (decode(encode(pixels, lossy=False)[1]).pixels == pixels).all()


def giant_png():
    data = bytearray(saved(CLEAN))
    data[16:24] = struct.pack(">II", 100_000, 100_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def giant_jpeg():
    data = bytearray(saved(CLEAN, "JPEG"))
    at = data.index(b"\xff\xc0") + 5
    data[at : at + 4] = struct.pack(">HH", 60_000, 60_000)
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (saved(CLEAN, "EPS"), "not an image"),
        (saved(picture(0, 99, 99), "JPEG")[:-200], "truncated"),
        (saved(CLEAN)[:-100], "truncated"),
        (giant_png(), "limit"),
        (giant_jpeg(), "limit"),
        (saved(Image.fromarray(np.array(GREY, "f")), "TIFF"), "outside 0 to 1"),
    ],
    ids=range(8),
)
def test_a_bad_image_names_its_cause(data, cause):
    with pytest.raises(BadSample, match=cause):
        decode(data)


def test_read_image_gives_the_asked_shape_or_names_the_file(tmp_path):
    (tmp_path / "a.JPG").write_bytes(saved(CLEAN))
    assert (read_image(tmp_path / "a.JPG").permute(1, 2, 0).numpy() == CLEAN).all()
    assert (read_image(tmp_path / "a.JPG", (1, 24, 32))[0].numpy() == GREY).all()
    assert read_image(tmp_path / "a.JPG", (3, 8, 4)).shape == (3, 8, 4)
    with pytest.raises(UserError, match=r"b\.png: No such file"):
        read_image(tmp_path / "b.png")
