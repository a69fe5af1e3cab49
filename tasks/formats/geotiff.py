"""The conventions of TIFF files that GDAL writes: nodata values, internal masks and bands marked as alpha."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffPage, TiffPageSeries

from tasks.formats.pixels import Pixels

_NODATA_TAG = 42113
# ModelPixelScale, ModelTiepoint, ModelTransformation, GeoKeyDirectory, GDAL_METADATA, GDAL_NODATA, RPC.
_GDAL_TAGS = (33550, 33922, 34264, 34735, 42112, _NODATA_TAG, 50844)


def has_gdal_tags(page: TiffPage) -> bool:
    """Return whether `page` is georeferenced or has a tag that GDAL defines."""
    return any(code in page.tags for code in _GDAL_TAGS)


def is_mask_page(page: TiffPage) -> bool:
    """Return whether `page` marks the valid pixels of another page."""
    return page.is_mask or page.photometric == PHOTOMETRIC.MASK


def is_alpha_band_data(band: Pixels, page: TiffPage) -> bool:
    """Return whether the 8-bit `band`, which `page` marks as alpha, is a measurement such as near infrared.

    GDAL marks any fourth 8-bit band as alpha. In a true alpha band, most visible pixels are fully opaque.
    """
    # Unlike image editors, GDAL always writes SampleFormat, and by default no resolution or software name.
    tags = page.tags
    has_gdal_defaults = "SampleFormat" in tags and "XResolution" not in tags and "Software" not in tags
    return (
        page.extrasamples == (EXTRASAMPLE.UNASSALPHA,)
        and (has_gdal_tags(page) or has_gdal_defaults)
        and bool(2 * np.count_nonzero(band == 255) < np.count_nonzero(band))
    )


def fill_invalid_pixels(values: Pixels, page: TiffPage, all_series: Sequence[TiffPageSeries]) -> Pixels:
    """Return `values`, of shape (planes, bands, height, width), with masked and nodata pixels made dark.

    8-bit data has a fixed scale: masked pixels become 0, and nodata values are kept. In deeper data, both
    become the band's lowest valid value, so that they do not widen the scale.
    """
    is_invalid = _read_invalid_mask(page, all_series)
    if values.dtype in (np.uint8, np.bool_):
        return values if is_invalid is None else np.where(is_invalid, values.dtype.type(0), values)
    if (is_nodata := _find_nodata(values, page)) is not None:
        is_invalid = is_nodata if is_invalid is None else is_nodata | is_invalid
    if is_invalid is None:
        return values
    valid_values = np.ma.masked_array(values, np.broadcast_to(is_invalid, values.shape))
    return np.where(is_invalid, valid_values.min(axis=(2, 3), keepdims=True).filled(0), values)


def _read_invalid_mask(page: TiffPage, all_series: Sequence[TiffPageSeries]) -> NDArray[np.bool_] | None:
    """Return which pixels the internal mask excludes, with shape (height, width), or None without a mask."""
    for series in all_series:
        has_same_size = series.shape == (page.imagelength, page.imagewidth)
        if has_same_size and is_mask_page(series.keyframe) and not is_mask_page(page):
            return np.equal(series.asarray(maxworkers=1), 0)
    return None


def _find_nodata(values: Pixels, page: TiffPage) -> NDArray[np.bool_] | None:
    """Return which of `values` equal the declared nodata value, or None if there is no such value."""
    try:
        nodata = float(page.tags.valueof(_NODATA_TAG, "").replace(",", "."))
    except ValueError:
        return None
    # The tag is text, in which the extremes of a float type are often rounded to 6 digits.
    tolerance = 1e-5 if abs(nodata) > 1e30 else 0
    with np.errstate(all="ignore"):
        return np.isclose(values, nodata, rtol=tolerance, atol=0, equal_nan=True)
