"""Image files as people save them, to and from uint8 pixels."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import simplejpeg
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps
from torch import Tensor
from torch.nn.functional import interpolate

from scoresteer.datamodules.samples.unreadable import BadSample, check_size
from scoresteer.errors import UserError

MAX_PIXELS = 2**28
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit refuses the 200 megapixels of a phone.
RAW_PIXELS = 128 * 128  # Up to here, any decoder's overhead outweighs the bytes that it saves.

# Not every format of Pillow: EPS would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "PPM", "BMP", "GIF", "TIFF", "AVIF")
_KEPT = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png", "WEBP": "webp", "PPM": "ppm"}
EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "ppm", "pgm", "pbm", "bmp", "gif", "tif", "tiff", "avif"}
    | {"heic", "heif"}  # Unreadable, but better named as skipped than passed over.
)


class Decoded(NamedTuple):
    pixels: np.ndarray  # (H, W, 1 or 3) uint8
    extension: str | None  # Set if any decoder gets these pixels from the bytes, so that they can be kept.
    lossy: bool


def decode(data: bytes, size: tuple[int, int] | None = None) -> Decoded:
    """Upright greyscale or RGB pixels. A JPEG far above `size` is decoded reduced, to twice it or more."""
    if data.startswith(b"\xff\xd8") and data.find(b"Exif\0", 0, 2**18) < 0:
        try:
            height, width, space, _ = simplejpeg.decode_jpeg_header(data)
            large = height * width > MAX_PIXELS or (size and height >= 4 * size[0] and width >= 4 * size[1])
            if space in ("YCbCr", "Gray") and not large:
                return Decoded(
                    simplejpeg.decode_jpeg(data, "GRAY" if space == "Gray" else "RGB"), "jpg", True
                )
        except (ValueError, KeyError):
            pass  # Pillow forgives more, and otherwise names the cause.
    try:
        return _decode_any(data, size)
    except Image.UnidentifiedImageError:
        raise BadSample(f"not an image in {', '.join(_FORMATS)} format" if data else "empty") from None
    except Exception as error:  # A damaged file can raise nearly anything in Pillow's plugins.
        raise BadSample(str(error).rstrip(".") or type(error).__name__) from None


def _decode_any(data: bytes, size: tuple[int, int] | None) -> Decoded:
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"its {image.height}x{image.width} pixels pass the limit of {MAX_PIXELS:,}")
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if size:
        height, width = size[::-1] if orientation in (5, 6, 7, 8) else size
        image.draft(None, (2 * width, 2 * height))
    plain = orientation == 1 and image.mode in ("L", "RGB") and not image.has_transparency_data
    extension = _KEPT.get(image.format or "") if plain else None
    lossy = image.format in ("JPEG", "MPO")
    ImageOps.exif_transpose(image, in_place=True)
    return Decoded(np.atleast_3d(_eight_bit(image)), extension, lossy)


def _eight_bit(image: Image.Image) -> np.ndarray:
    if image.mode == "F" or image.mode.startswith("I"):
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values lie outside 0 to {white}, so black and white are unknown")
        return np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        return np.array(ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB"))
    mode = image.mode
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    pixels = np.array(image.convert("L" if mode in ("1", "L", "LA") else "RGB"))
    return pixels[..., 0].copy() if mode == "P" and (pixels == pixels[..., :1]).all() else pixels


def fit(pixels: np.ndarray, size: tuple[int, int] | None, channels: int | None = None) -> np.ndarray:
    """(H, W, C) pixels cropped centrally to the aspect of `size`, then resized by antialiased bicubic."""
    if channels == 1 and pixels.shape[2] == 3:
        pixels = np.atleast_3d(np.array(Image.fromarray(pixels).convert("L")))
    if size and pixels.shape[:2] != size:
        scale = min(pixels.shape[0] / size[0], pixels.shape[1] / size[1])
        height, width = (max(1, round(side * scale)) for side in size)
        top, left = (pixels.shape[0] - height) // 2, (pixels.shape[1] - width) // 2
        # torch's vectorised uint8 kernel wants a dense channels-last input.
        crop = torch.from_numpy(pixels[None, top : top + height, left : left + width].copy())
        resized = interpolate(crop.permute(0, 3, 1, 2), size, mode="bicubic", antialias=True)
        pixels = resized[0].permute(1, 2, 0).numpy()
    return pixels.repeat(3, axis=2) if channels == 3 and pixels.shape[2] == 1 else pixels


def raw_header(height: int, width: int, channels: int) -> bytes:
    """The header of a binary PGM or PPM file, after which come the pixels themselves."""
    return b"P%d\n%d %d\n255\n" % (5 if channels == 1 else 6, width, height)


def encode_raw(pixels: np.ndarray) -> tuple[str, bytes]:
    """Return the extension and the bytes of a binary PGM or PPM file."""
    return "ppm", raw_header(*pixels.shape) + pixels.tobytes()


def encode(pixels: np.ndarray, lossy: bool) -> tuple[str, bytes]:
    """An extension and bytes: raw PPM for small images, else JPEG if `lossy`, else PNG."""
    height, width, channels = pixels.shape
    if height * width <= RAW_PIXELS:
        return encode_raw(pixels)
    image, file = Image.fromarray(pixels[..., 0] if channels == 1 else pixels), io.BytesIO()
    if lossy:
        image.save(file, "JPEG", quality=95, subsampling=0)
    else:
        image.save(file, "PNG", compress_level=1)
    return "jpg" if lossy else "png", file.getvalue()


def pixels_of(data: bytes, shape: tuple[int, int, int]) -> np.ndarray:
    """The (H, W, C) pixels of an image file's bytes, for a `shape` (C, H, W)."""
    channels, size = shape[0], shape[1:]
    pixels = decode(data, size).pixels
    return pixels if pixels.shape == (*size, channels) else fit(pixels, size, channels)


def read_image(path: str | Path, shape: tuple[int, int, int] | None = None) -> Tensor:
    """Any image file as uint8 (C, H, W), the way `pack` reads it. Without `shape`, at its own."""
    try:
        check_size(Path(path).stat().st_size)
        data = Path(path).read_bytes()
        pixels = pixels_of(data, (shape[0], shape[1], shape[2])) if shape else decode(data).pixels
    except (OSError, BadSample) as error:
        raise UserError(f"Cannot read the image {path}: {getattr(error, 'strerror', error)}.") from None
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous()
