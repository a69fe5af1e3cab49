"""Reading single images whose headers Pillow parses: PNG, JPEG, BMP, Netpbm, GIF and WebP."""

import warnings
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import PngImageFile

from tasks.formats.limits import MAX_PIXELS
from tasks.formats.pixels import OpenImage, Pixels, apply_orientation, flatten_alpha, normalize_dtype
from tasks.formats.readers.png import decode_png
from tasks.runtime.errors import InputError

_PILLOW_FORMATS = ("JPEG", "BMP", "PPM", "GIF", "WEBP")


@contextmanager
def open_file(path: Path) -> Generator[OpenImage]:
    """Read the header of `path` and yield the undecoded image."""
    with path.open("rb") as file:
        try:
            yield _open_single_image(path, file, is_png=file.read(4) == b"\x89PNG")
        except UnidentifiedImageError:
            raise InputError(
                f"{path} is not an image, or has a damaged header. Replace or remove it."
            ) from None


def _read_png_header(file: BinaryIO) -> ImageFile:
    """Return the undecoded image, without the size check that `Image.open` adds."""
    file.seek(0)
    try:
        return PngImageFile(file)
    except SyntaxError:
        raise UnidentifiedImageError from None


def _read_other_header(path: Path, file: BinaryIO) -> ImageFile:
    """Return the undecoded image, without changing the caller's `Image.MAX_IMAGE_PIXELS`.

    By default Pillow warns above 89 million pixels and raises above 179 million, and several of its plugins
    check this while parsing. `MAX_PIXELS` lies in between, so only the warning has to be suppressed.
    Pillow also warns about malformed EXIF data.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(file, formats=_PILLOW_FORMATS)
            # The first access parses the next frame of a GIF, which repeats the check. Pillow caches it.
            getattr(image, "is_animated", False)
            return image
    except Image.DecompressionBombError:
        limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
        raise InputError(
            f"{path} is too large; the limit is {limit:,} pixels. Tile or downscale it."
        ) from None


def _open_single_image(path: Path, file: BinaryIO, *, is_png: bool) -> OpenImage:
    image = _read_png_header(file) if is_png else _read_other_header(path, file)
    # Cameras append previews to a JPEG, which makes it an MPO.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise InputError(f"{path} is an animation. Save it as a multi-page TIFF or a directory of frames.")

    # Pillow would reduce a 16-bit color PPM to 8 bits. Its decoder's last argument is the maximum value.
    decoder_arguments = image.tile[0].args if (image.format, image.mode) == ("PPM", "RGB") else None
    if isinstance(decoder_arguments, tuple) and decoder_arguments[-1] > 255:
        raise InputError(f"{path} is a 16-bit colour PPM. Save it as TIFF or PNG.")

    def decode() -> Pixels:
        values, has_exif = _decode_png(file) if is_png else (_decode_with_pillow(image), True)
        values = _convert_to_frame(values)
        return apply_orientation(values, _read_orientation(image)) if has_exif else values

    return OpenImage(1, image.height, image.width, decode)


def decode_pillow_image(image: Image.Image) -> Pixels:
    """Return a caller's image as its file is decoded, with shape (frames, colors, height, width)."""
    if image.format == "TIFF":  # Its pages are frames, and Pillow applies their orientation.
        position = image.tell()
        pages = [_convert_to_frame(_decode_with_pillow(page)) for page in ImageSequence.Iterator(image)]
        image.seek(position)
        return np.concatenate(pages)
    return apply_orientation(_convert_to_frame(_decode_with_pillow(image)), _read_orientation(image))


def _convert_to_frame(values: Pixels) -> Pixels:
    values = np.atleast_3d(normalize_dtype(values)).transpose(2, 0, 1)[None]
    return flatten_alpha(values) if values.shape[1] in (2, 4) else values


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if it is absent or the EXIF data is malformed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # The parser raises arbitrary exception types, and the pixels are already decoded.
        return 1


def _decode_png(file: BinaryIO) -> tuple[Pixels, bool]:
    """Return the pixels, and whether the file may contain EXIF data.

    Pillow decodes the pixels again to look for EXIF data, so the caller skips that where possible. Unlike
    Pillow, libpng preserves 16-bit color and verifies the pixel checksums. It is also faster.
    """
    from imagecodecs import PngError

    file.seek(0)
    content = file.read()
    try:
        return decode_png(content), b"eXIf" in content
    except PngError as error:
        raise ValueError(f"it is truncated or damaged ({error})") from None


def _decode_with_pillow(image: Image.Image) -> Pixels:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return np.asarray(image).astype(np.uint16)
    if image.mode in ("1", "L", "RGB", "I", "F") and not image.has_transparency_data:
        return np.asarray(image)
    return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
