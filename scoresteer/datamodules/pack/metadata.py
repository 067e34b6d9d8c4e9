"""Image files cut down to what a decoder needs, without decoding them.

EXIF, XMP, IPTC, comments, thumbnails, colour profiles and appended files can tell where, when and by whom a
photo was taken. Only known parts are kept, so that a vendor's own parts go too.
"""

import re
import struct

# In compressed data, 0xFF is followed by a stuffed zero, a restart number or more 0xFF.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_END_OF_IMAGE = 0xD9
_START_OF_SCAN = 0xDA
_JFIF = 0xE0
_ADOBE = 0xEE
_JPEG_CODING = range(0xC0, 0xE0)  # Frames, tables and scans.
_PNG_KEPT = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_WEBP_KEPT = (b"VP8X", b"ALPH", b"VP8 ", b"VP8L")
_WEBP_ALPHA_FLAG = 0x10


def stripped(extension: str | None, data: bytes) -> bytes | None:
    """Return a file with the same pixels and no metadata, or None if it has to be encoded anew."""
    match extension:
        case "jpg":
            return _jpeg(data)
        case "png":
            return _png(data)
        case "webp":
            return _webp(data)
    return None


def _jpeg(data: bytes) -> bytes:
    parts = [data[:2]]
    at = 2
    in_scan = False
    while marker := _JPEG_MARKER.search(data, at):
        if in_scan:
            parts.append(data[at : marker.start()])
        kind = marker[0][1]
        if kind == _END_OF_IMAGE:
            return b"".join([*parts, marker[0]])
        at = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2], "big")
        payload = _jpeg_payload(kind, data[marker.end() + 2 : at])
        if payload is not None:
            parts += [marker[0], struct.pack(">H", len(payload) + 2), payload]
        in_scan = kind == _START_OF_SCAN
    if in_scan:
        parts.append(data[at:])
    return b"".join([*parts, b"\xff\xd9"])


def _jpeg_payload(kind: int, payload: bytes) -> bytes | None:
    """Return what is kept of a segment. The JFIF and Adobe headers tell decoders the colour space."""
    if kind == _JFIF and payload.startswith(b"JFIF\0"):
        return payload[:12] + b"\0\0"  # A thumbnail of 0 by 0 pixels.
    if kind == _ADOBE and payload.startswith(b"Adobe"):
        return payload[:12]
    return payload if kind in _JPEG_CODING else None


def _png(data: bytes) -> bytes:
    parts = [data[:8]]
    at = 8
    while at + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, at)
        end = at + 12 + size
        if kind in _PNG_KEPT:
            parts.append(data[at:end])
        if kind == b"IEND":
            break
        at = end
    return b"".join(parts)


def _webp(data: bytes) -> bytes | None:
    parts = [b"WEBP"]
    at = 12
    riff_end = min(len(data), 8 + int.from_bytes(data[4:8], "little"))
    while at + 8 <= riff_end:
        kind, size = struct.unpack_from("<4sI", data, at)
        end = at + 8 + size + size % 2
        chunk = data[at:end]
        if kind == b"ANIM":
            return None
        if kind == b"VP8X":  # Its other flags announce the chunks that are dropped.
            chunk = chunk[:8] + bytes([chunk[8] & _WEBP_ALPHA_FLAG]) + chunk[9:]
        if kind in _WEBP_KEPT:
            parts.append(chunk)
        at = end
    body = b"".join(parts)
    return b"RIFF" + struct.pack("<I", len(body)) + body
