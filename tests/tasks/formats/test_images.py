import logging
import struct
import subprocess
import sys
import warnings
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from tasks.data.decoding import decode_stack
from tasks.formats.images import open_image
from tasks.formats.limits import MAX_PIXELS
from tasks.runtime.errors import InputError
from tests.tasks.image_files import make_noise

GREY = make_noise(0, 1, 12, 20)
RGB = make_noise(1, 3, 12, 20)
GREY_UINT16 = make_noise(2, 1, 12, 20, dtype=np.uint16, max_value=65535)
RGB_UINT16 = make_noise(3, 3, 12, 20, dtype=np.uint16, max_value=65535)
TWELVE_BIT = make_noise(4, 1, 12, 20, dtype=np.uint16, max_value=4095)
FOUR_FRAMES = make_noise(5, 4, 12, 20)
FLOATS = (FOUR_FRAMES / 7 - 3).astype(np.float32)
SIGNED = GREY_UINT16.view(np.int16)
BILEVEL = (GREY > 127) * np.uint8(255)
PALETTE = make_noise(6, 256, 3)
PALETTED = PALETTE[GREY[0]].transpose(2, 0, 1)
GREEN_LUT = np.outer([0, 1, 0], np.arange(65536)).astype(np.uint16)
OPAQUE_ALPHA = np.full_like(GREY, 255)


def move_channels_last(channels):
    return np.ascontiguousarray(np.moveaxis(channels, 0, -1).squeeze())


def make_pillow_writer(channels, **options):
    return lambda path: Image.fromarray(move_channels_last(channels)).save(path, **options)


def make_tiff_writer(values, photometric="minisblack", **options):
    return lambda path: tifffile.imwrite(path, values, photometric=photometric, **options)


def make_bytes_writer(content):
    return lambda path: path.write_bytes(content)


def make_npy_writer(values):
    return lambda path: np.save(path, values)


def write_with_palette(path):
    image = Image.fromarray(GREY[0])
    image.putpalette(PALETTE.tobytes())
    image.save(path)


def make_page_writer(*pages, thumbnail=False):
    def write(path):
        with tifffile.TiffWriter(path) as writer:
            for page in pages:
                writer.write(page)
            if thumbnail:
                writer.write(pages[0][:5, :5], subfiletype=1)

    return write


def write_pillow_pages(path):
    first, *rest = map(Image.fromarray, RGB)
    first.save(path, save_all=True, append_images=rest)


SINGLE_IMAGES = {
    "grey.png": (make_pillow_writer(GREY), GREY),
    "rgb.PNG": (make_pillow_writer(RGB), RGB),
    "grey as rgb.png": (make_pillow_writer(GREY.repeat(3, 0)), GREY),
    "opaque.png": (make_pillow_writer(np.concatenate([RGB, OPAQUE_ALPHA])), RGB),
    "grey and alpha.png": (make_pillow_writer(np.concatenate([GREY, OPAQUE_ALPHA])), GREY),
    "cut out.png": (make_pillow_writer(np.concatenate([RGB, BILEVEL])), RGB * (BILEVEL > 0)),
    "black on transparent.png": (make_pillow_writer(np.concatenate([0 * RGB, GREY])), GREY),
    "palette.png": (write_with_palette, PALETTED),
    "bilevel.png": (make_pillow_writer(BILEVEL > 0), BILEVEL),
    "16 bits.png": (make_pillow_writer(GREY_UINT16), GREY_UINT16),
    "16-bit colour.png": (
        make_bytes_writer(imagecodecs.png_encode(move_channels_last(RGB_UINT16))),
        RGB_UINT16,
    ),
    "really a png.jpg": (make_pillow_writer(RGB, format="PNG"), RGB),
    "rgb.bmp": (make_pillow_writer(RGB), RGB),
    "palette.bmp": (write_with_palette, PALETTED),
    "palette.gif": (write_with_palette, PALETTED),
    "grey.pgm": (make_pillow_writer(GREY), GREY),
    "16 bits.pgm": (
        make_bytes_writer(b"P5 20 12 65535\n" + GREY_UINT16.astype(">u2").tobytes()),
        GREY_UINT16,
    ),
    "rgb.ppm": (make_pillow_writer(RGB), RGB),
    "lossless.webp": (make_pillow_writer(RGB, lossless=True), RGB),
    "lzw.TIFF": (make_pillow_writer(RGB, compression="tiff_lzw"), RGB),
    "16-bit colour.tif": (make_tiff_writer(move_channels_last(RGB_UINT16), "rgb"), RGB_UINT16),
    "planar.tif": (make_tiff_writer(RGB, "rgb", planarconfig="separate"), RGB),
    "alpha.tif": (make_pillow_writer(np.concatenate([RGB, OPAQUE_ALPHA])), RGB),
    "palette.tif": (write_with_palette, PALETTED),
    "imagej lut.tif": (
        make_tiff_writer(GREY[0], "palette", kind="imagej", colormap=PALETTE.T * np.uint16(256)),
        GREY,
    ),
    "16-bit lut.tif": (make_tiff_writer(TWELVE_BIT[0], "palette", colormap=GREEN_LUT), TWELVE_BIT),
    "white is zero.tif": (make_tiff_writer(255 - GREY[0], "miniswhite"), GREY),
    "bilevel.tif": (make_pillow_writer(BILEVEL > 0), BILEVEL),
    "big-endian.tif": (make_tiff_writer(GREY_UINT16[0], byteorder=">"), GREY_UINT16),
    "12 bits.tif": (make_tiff_writer(TWELVE_BIT[0], bitspersample=12), TWELVE_BIT),
    "signed.tif": (make_tiff_writer(SIGNED[0]), SIGNED),
    "thumbnail.tif": (make_page_writer(GREY[0], thumbnail=True), GREY),
    "grey.npy": (make_npy_writer(GREY[0]), GREY),
    "rgb.npy": (make_npy_writer(move_channels_last(RGB)), RGB),
}
STACKS = {
    "three pages.tif": (make_tiff_writer(RGB), RGB),
    "four pages.tif": (make_tiff_writer(FOUR_FRAMES), FOUR_FRAMES),
    "pillow pages.tif": (write_pillow_pages, RGB),
    "written one by one.tif": (make_page_writer(*FOUR_FRAMES), FOUR_FRAMES),
    "four planes marked rgba.tif": (
        make_tiff_writer(FOUR_FRAMES, "rgb", planarconfig="separate"),
        FOUR_FRAMES,
    ),
    "16-bit planes marked rgb.tif": (
        make_tiff_writer(RGB_UINT16, "rgb", planarconfig="separate"),
        RGB_UINT16,
    ),
    "interleaved.tif": (
        make_tiff_writer(move_channels_last(FOUR_FRAMES), planarconfig="contig"),
        FOUR_FRAMES,
    ),
    "tiled.tif": (
        make_tiff_writer(FOUR_FRAMES, tile=(16, 16), compression="zlib", bigtiff=True),
        FOUR_FRAMES,
    ),
    "imagej.tif": (make_tiff_writer(RGB_UINT16, kind="imagej", metadata={"axes": "CYX"}), RGB_UINT16),
    "hyperstack.tif": (
        make_tiff_writer(FOUR_FRAMES.reshape(2, 2, 12, 20), kind="imagej", metadata={"axes": "ZCYX"}),
        FOUR_FRAMES,
    ),
    "one file.ome.tif": (make_tiff_writer(RGB_UINT16, metadata={"axes": "CYX"}), RGB_UINT16),
    "lut.ome.tif": (
        make_tiff_writer(RGB_UINT16, "palette", colormap=GREEN_LUT, metadata={"axes": "CYX"}),
        RGB_UINT16,
    ),
    "float.tif": (make_tiff_writer(FLOATS), FLOATS),
    "three frames.npy": (make_npy_writer(RGB), RGB),
    "double.npy": (make_npy_writer(FLOATS.astype(float)), FLOATS),
    "big-endian.npy": (make_npy_writer(RGB_UINT16.astype(">u2")), RGB_UINT16),
}


@pytest.mark.parametrize("name", SINGLE_IMAGES | STACKS)
def test_lossless_formats_round_trip(tmp_path, name):
    write, expected = (SINGLE_IMAGES | STACKS)[name]
    write(tmp_path / name)
    stack = decode_stack([tmp_path / name])
    np.testing.assert_array_equal(stack.pixels, expected, strict=True)
    assert stack.is_single_image == (name in SINGLE_IMAGES)


@pytest.mark.parametrize("name", ["rgb.JPG", "cmyk.jpeg", "jpeg.tif"])
def test_lossy_formats_approximately_preserve_color(tmp_path, name):
    color = np.full((16, 16, 3), (200, 90, 30), np.uint8)
    if name.endswith("tif"):
        tifffile.imwrite(tmp_path / name, color, compression="jpeg")
    else:
        Image.fromarray(color).convert(name.partition(".")[0].upper()).save(tmp_path / name)
    np.testing.assert_allclose(move_channels_last(decode_stack([tmp_path / name]).pixels), color, atol=3)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_orientation_matches_pillow_exif_transpose(tmp_path, suffix, orientation):
    path = tmp_path / f"photo.{suffix}"
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(move_channels_last(RGB)).save(path, exif=exif)
    with Image.open(path) as image:
        np.testing.assert_array_equal(
            move_channels_last(decode_stack([path]).pixels), ImageOps.exif_transpose(image)
        )


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("options", [{}, {"dpi": (72, 72)}])
@pytest.mark.parametrize(
    "exif", [b"not a TIFF header", b"II*\0", b"II*\0\x08\0\0\0\xff\xff\x12\x01", b"MM\0*\xff\xff\xff\xff"]
)
def test_malformed_exif_is_ignored_without_a_warning(tmp_path, suffix, options, exif):
    make_pillow_writer(RGB)(intact_path := tmp_path / f"intact.{suffix}")
    make_pillow_writer(RGB, exif=b"Exif\0\0" + exif, **options)(path := tmp_path / f"malformed.{suffix}")
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(decode_stack([path]).pixels, decode_stack([intact_path]).pixels)


def test_lookup_table_of_an_8_bit_ome_tiff_is_ignored(tmp_path):
    make_tiff_writer(GREY[0], "palette", colormap=PALETTE.T * np.uint16(256))(path := tmp_path / "a.ome.tif")
    np.testing.assert_array_equal(decode_stack([path]).pixels, GREY, strict=True)


def write_oversized_png(path):
    def pack_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", 50_000, 50_000, 8, 0, 0, 0, 0)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + pack_chunk(header) + pack_chunk(b"IDAT") + pack_chunk(b"IEND"))


INVALID_FILES = {
    "empty.png": (make_bytes_writer(b""), "is empty"),
    "web page.jpg": (make_bytes_writer(b"<html>Not found</html>"), "is not an image"),
    "animation.gif": (write_pillow_pages, "is an animation"),
    "16 bits.ppm": (make_bytes_writer(b"P6 1 1 65535\n" + bytes(6)), "16-bit colour PPM"),
    "cmyk.tif": (make_tiff_writer(move_channels_last(FOUR_FRAMES), "separated"), "neither grey nor RGB"),
    "two sizes.tif": (make_page_writer(GREY[0], GREY[0, :7, :7]), "2 separate images"),
    "nan.tif": (make_tiff_writer(FLOATS * np.nan), "NaN"),
    "channels last.npy": (make_npy_writer(make_noise(0, 12, 20, 5)), r"shape \(12, 20, 5\)"),
    "channels last.tif": (make_tiff_writer(make_noise(0, 12, 20, 5)), r"shape \(12, 20, 5\)"),
    "objects.npy": (make_npy_writer(np.array([[{}]])), "cannot be read"),
    "complex.npy": (make_npy_writer(GREY[0] * 1j), "not real numbers"),
    "huge.png": (write_oversized_png, "50,000 × 50,000 px; the limit"),
    "too many frames.tif": (make_tiff_writer(np.zeros((1025, 2, 2), np.uint8)), "1,025 frames; the limit"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_error_names_the_file_and_the_cause(tmp_path, name):
    write, cause = INVALID_FILES[name]
    write(tmp_path / name)
    with pytest.raises(InputError, match=f"{name} .*{cause}"):
        decode_stack([tmp_path / name])


@pytest.mark.parametrize("name", SINGLE_IMAGES | STACKS)
def test_truncated_file_is_rejected_or_decoded_exactly(tmp_path, name, capfd):
    write, expected = (SINGLE_IMAGES | STACKS)[name]
    write(path := tmp_path / name)
    content = path.read_bytes()
    for length in range(1, len(content), len(content) // 40 + 1):
        path.write_bytes(content[:length])
        try:
            pixels = decode_stack([path]).pixels
        except InputError:
            continue
        np.testing.assert_array_equal(pixels, expected, err_msg=f"truncated at {length} of {len(content)}")
    assert not capfd.readouterr().err


def test_import_and_decoding_leave_global_settings_unchanged(tmp_path):
    make_pillow_writer(RGB)(path := tmp_path / "rgb.png")
    script = """
import logging, pathlib, sys
from PIL import Image

logger = logging.getLogger("imagecodecs")
expected = (Image.MAX_IMAGE_PIXELS, logger.level, [])
from tasks.data.decoding import decode_stack

decode_stack([pathlib.Path(sys.argv[1])])
assert (Image.MAX_IMAGE_PIXELS, logger.level, logger.filters) == expected
"""
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=60)


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "ppm", "gif", "webp"])
def test_size_in_the_warning_range_of_pillow_decodes_without_a_warning(tmp_path, monkeypatch, suffix):
    assert MAX_PIXELS <= 2 * Image.MAX_IMAGE_PIXELS  # Pillow raises an error above this size.
    make_pillow_writer(RGB)(path := tmp_path / f"rgb.{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", RGB[0].size - 1)
    with warnings.catch_warnings(action="error"):
        assert decode_stack([path]).pixels.shape == RGB.shape


def test_image_at_the_pixel_limit_opens_and_larger_images_are_rejected(tmp_path):
    path = tmp_path / "header.pgm"
    path.write_bytes(b"P5 10000 %d 255\n" % (MAX_PIXELS // 10_000))
    with warnings.catch_warnings(action="error"), open_image(path) as image:
        assert image.height * image.width == MAX_PIXELS
    for height in (MAX_PIXELS // 10_000 + 1, 50_000):
        path.write_bytes(b"P5 10000 %d 255\n" % height)
        with pytest.raises(InputError, match=f"header.pgm .*the limit is {MAX_PIXELS:,} pixels"):
            decode_stack([path])


def test_libpng_warnings_are_suppressed_only_during_decoding(tmp_path, caplog):
    make_pillow_writer(RGB, icc_profile=b"invalid")(path := tmp_path / "profile.png")
    with caplog.at_level(logging.WARNING):
        decode_stack([path])
        assert not caplog.records
        imagecodecs.png_decode(path.read_bytes())
    assert [record.name for record in caplog.records] == ["imagecodecs"]
