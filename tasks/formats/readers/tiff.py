"""Reading TIFF files according to the axes in their metadata."""

import logging
import math
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffPage, TiffPageSeries

from tasks.formats.geotiff import fill_invalid_pixels, has_gdal_tags, is_alpha_band_data, is_mask_page
from tasks.formats.pixels import OpenImage, Pixels, apply_orientation, flatten_alpha, normalize_dtype
from tasks.runtime.errors import InputError

_GREY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE, PHOTOMETRIC.CFA)


@contextmanager
def open_strict_tiff(path: Path) -> Generator[TiffFile]:
    """Open `path`, and raise ValueError on exit if tifffile logged that the file is corrupt.

    On its own, tifffile continues with missing or blank planes.
    """
    error_messages: list[str] = []

    def capture_record(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        # Instruments often write nonstandard tags, which do not affect the pixels.
        if "TiffTag" not in message and (record.levelno >= logging.ERROR or " series " in message):
            error_messages.append(message.rpartition("> ")[2])
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(capture_record)
    try:
        with TiffFile(path) as tiff:
            yield tiff
    finally:
        logger.removeFilter(capture_record)
    if error_messages:
        raise ValueError(f"it is truncated or damaged ({error_messages[0]})")


@contextmanager
def open_file(path: Path) -> Generator[OpenImage]:
    """Read the header of the TIFF file at `path` and yield the undecoded image."""
    with open_strict_tiff(path) as tiff:
        # The OME series of a multi-file image would include the planes of other files.
        all_series = list(tiff.series(kind="generic") if is_multi_file(tiff) else tiff.series)
        image_series = _select_image_series(path, all_series)
        page = image_series[0].keyframe
        if page.photometric not in _GREY_PHOTOMETRICS and not _is_rgb(page):
            raise InputError(f"{path} is neither grey nor RGB. Convert it to grey or RGB.")
        values_per_frame = (
            page.imagelength * page.imagewidth * (page.samplesperpixel if _is_single_frame(page) else 1)
        )
        frame_count = sum(math.prod(series.shape) for series in image_series) // values_per_frame

        def decode() -> Pixels:
            return np.concatenate([_decode_series(series, all_series, tiff) for series in image_series])

        yield OpenImage(frame_count, page.imagelength, page.imagewidth, decode)


def is_multi_file(tiff: TiffFile) -> bool:
    """Return whether the OME metadata refers to planes in other files, or is stored in another file."""
    if not tiff.ome_metadata:
        return False
    root = ElementTree.fromstring(tiff.ome_metadata)
    return root.find("{*}BinaryOnly") is not None or len(list_plane_files(root)) > 1


def list_plane_files(element: ElementTree.Element) -> dict[str, str | None]:
    """Return the UUID of each file name under `element`, ordered by time, depth and channel."""
    blocks = sorted(
        element.iterfind(".//{*}TiffData"),
        key=lambda block: [int(block.get(f"First{axis}", 0)) for axis in "TZC"],
    )
    links = (link for block in blocks for link in block.iterfind("{*}UUID[@FileName]"))
    return {PureWindowsPath(link.attrib["FileName"]).name: link.text for link in links}


def _select_image_series(path: Path, all_series: list[TiffPageSeries]) -> list[TiffPageSeries]:
    """Return `all_series`, except thumbnails and masks.

    Frames that were written separately form one series each.
    """
    all_series = [series for series in all_series if not is_mask_page(series.keyframe)] or all_series
    image_series = [series for series in all_series if not series.keyframe.is_reduced] or all_series
    if not image_series:
        raise ValueError("it is truncated or contains no image")
    if len(image_series) > 1 and (
        image_series[0].kind == "ome"
        or len({(series.keyframe.shape, series.dtype) for series in image_series}) > 1
    ):
        raise InputError(f"{path} contains {len(image_series)} separate images. Save each as one file.")
    # tifffile writes a (height, width, 5) array as many pages that are 5 px wide, and names no axes.
    if image_series[0].axes == "QYX" and image_series[0].shape[2] < min(image_series[0].shape[:2]):
        raise InputError(
            f"{path} has the shape {image_series[0].shape} and does not name its axes. "
            "Save it as (frames, height, width), with the axes CYX in its metadata."
        )
    return image_series


def _is_rgb(page: TiffPage) -> bool:
    # The JPEG decoder turns YCbCr into RGB.
    return page.photometric == PHOTOMETRIC.RGB or (
        page.photometric == PHOTOMETRIC.YCBCR and page.compression == 7
    )


def _has_alpha(page: TiffPage) -> bool:
    """Return whether the page has an alpha channel in the layout that image editors write.

    Other layouts are treated as data, because TIFF writers mark any fourth channel as alpha.
    """
    return (
        page.extrasamples in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        and page.dtype == np.uint8
        and page.planarconfig == PLANARCONFIG.CONTIG
    )


def _is_single_frame(page: TiffPage) -> bool:
    """Return whether the values of a pixel are the colors of one frame, rather than one frame each."""
    if page.samplesperpixel > 1 and page.planarconfig == PLANARCONFIG.SEPARATE and page.dtype != np.uint8:
        return False  # Writers mark any three planes as RGB; above 8 bits, each needs a separate scale.
    return page.samplesperpixel - _has_alpha(page) == (3 if _is_rgb(page) else 1)


def _decode_series(series: TiffPageSeries, all_series: list[TiffPageSeries], tiff: TiffFile) -> Pixels:
    for plane in series:
        # GDAL omits the tiles that contain only nodata, and tifffile fills them with that value.
        if plane is None or not (all(plane.databytecounts) or has_gdal_tags(series.keyframe)):
            raise ValueError("some of its planes are missing")
        if max(map(sum, zip(plane.dataoffsets, plane.databytecounts, strict=True))) > tiff.filehandle.size:
            raise ValueError("it is truncated")

    page = series.keyframe
    separate_count, _, height, width, interleaved_count = page.shaped
    values = series.asarray(maxworkers=1).reshape(
        -1, separate_count, page.imagedepth, height, width, interleaved_count
    )
    values = values.transpose(0, 2, 1, 5, 3, 4).reshape(-1, page.samplesperpixel, height, width)
    values = fill_invalid_pixels(values, page, all_series)
    if not _is_single_frame(page) or (_has_alpha(page) and is_alpha_band_data(values[:, -1], page)):
        values = values.reshape(-1, 1, height, width)
    elif _has_alpha(page):
        values = values[:, :-1] if page.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA else flatten_alpha(values)

    # In ImageJ, a palette or an inversion affects only the display, not the measured values. So does a
    # palette in an OME-TIFF, or one for more than 8 bits.
    if not tiff.is_imagej:
        has_indexed_colors = page.photometric == PHOTOMETRIC.PALETTE and page.bitspersample <= 8
        if has_indexed_colors and not tiff.is_ome and page.colormap is not None:
            palette = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
            values = palette.astype(np.uint8)[:, values[:, 0].astype(np.intp)].swapaxes(0, 1)
        elif page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind in "bu":
            values = ~values if values.dtype.kind == "b" else 2**page.bitspersample - 1 - values
    return apply_orientation(normalize_dtype(values), page.tags.valueof("Orientation", 1))
