import io
import tarfile

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from scoresteer.datamodules.pack.packing import pack
from scoresteer.datamodules.samples.images import decode, pixels_of
from tests.data.helpers import contents, picture, saved, write
from tests.support import cli

SECRET = b"Home-Street"
NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(140, 150, 3), dtype=np.uint8))


def exif(orientation=1):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    tags[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: SECRET.decode()}
    return tags


def texts():
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("Author", SECRET.decode())
    chunks.add_itxt("XML:com.adobe.xmp", SECRET.decode())
    chunks.add(b"prIv", SECRET, after_idat=True)
    return chunks


def with_comment_between_scans(data):
    at = data.rindex(b"\xff\xda")
    return data[:at] + b"\xff\xfe" + (len(SECRET) + 2).to_bytes(2, "big") + SECRET + data[at:]


TAGS = {"exif": exif(), "xmp": SECRET, "icc_profile": SECRET}
PHOTOS = {
    "jpeg": saved(NOISE, "JPEG", comment=SECRET, restart_marker_rows=1, **TAGS) + SECRET,
    "grey": saved(NOISE.convert("L"), "JPEG", **TAGS),
    "adobe": saved(NOISE, "JPEG", keep_rgb=True, **TAGS),
    "progressive": with_comment_between_scans(saved(NOISE, "JPEG", progressive=True, **TAGS)),
    "turned": saved(NOISE, "JPEG", exif=exif(6)),
    "mpo": saved(NOISE, "MPO", save_all=True, append_images=[picture()], **TAGS),
    "png": saved(NOISE, pnginfo=texts(), **TAGS) + SECRET,
    "webp": saved(NOISE, "WEBP", **TAGS) + SECRET,
    "lossless-webp": saved(NOISE, "WEBP", lossless=True, **TAGS),
    "animated-webp": saved(NOISE, "WEBP", save_all=True, append_images=[NOISE.rotate(9)], **TAGS),
    "ppm": saved(NOISE, "PPM").replace(b"P6\n", b"P6\n# " + SECRET + b"\n", 1),
    "tiff": saved(NOISE, "TIFF", description=SECRET.decode()),
}


@pytest.mark.parametrize("kind", PHOTOS)
def test_no_picture_keeps_metadata_and_none_changes_a_pixel(tmp_path, kind):
    photo = PHOTOS[kind]
    assert SECRET in photo
    table = "file_name,control,prompt_image\na.jpg,a.jpg,a.jpg\n"
    pack(write(tmp_path / "source", {"a.jpg": photo, "metadata.csv": table}), tmp_path / "out")
    shard = tmp_path / "out" / "train-000000.tar"
    assert SECRET not in shard.read_bytes()
    with tarfile.open(shard) as tar:
        members = [tar.extractfile(member).read() for member in tar]
    assert len(members) == 3
    for member in members:
        assert np.array_equal(decode(member).pixels, decode(photo).pixels)
        with Image.open(io.BytesIO(member)) as stored:
            assert np.array_equal(np.atleast_3d(stored), decode(photo).pixels)
            assert not stored.getexif()
        if kind not in ("turned", "animated-webp", "tiff"):  # The others were not encoded anew.
            assert len(member) < len(photo)


@pytest.mark.parametrize(
    ("options", "exact"), [([], True), (["--lossless"], True), (["--no-lossless"], False)]
)
def test_resized_jpegs_are_lossless_unless_asked(tmp_path, options, exact):
    photo = saved(NOISE, "JPEG")
    cli(
        "pack",
        write(tmp_path / "source", {"a.jpg": photo}),
        "--out",
        tmp_path / "out",
        "--size",
        130,
        *options,
    )
    [(_, stored)] = contents(tmp_path / "out")
    assert (stored == pixels_of(photo, (3, 130, 130)).transpose(2, 0, 1).tobytes()) == exact
