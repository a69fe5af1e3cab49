import numpy as np
import pytest
import tifffile

from tasks.data.decoding import decode_stack
from tasks.runtime.errors import InputError
from tests.tasks.image_files import make_noise

PIXEL_SCALE_TAG = (33550, "d", 3, (10.0, 10.0, 0.0), True)
RGB = make_noise(0, 3, 32, 32)


def write_bands(path, bands, nodata):
    tifffile.imwrite(
        path,
        bands.transpose(1, 2, 0),
        photometric="minisblack",
        planarconfig="contig",
        extratags=[(42113, "s", 0, nodata, True)],
        metadata=None,
    )
    return path


@pytest.mark.parametrize(
    ("dtype", "stored", "declared"),
    [
        ("f4", -9999, "-9999"),
        ("f4", np.nan, "nan"),
        ("f4", np.finfo("f4").min, "-3.40282e+38"),
        ("f8", np.finfo("f8").min, "-1.7976931348623157e+308"),
        ("i2", -32768, "-32768"),
        ("u2", 65535, "65535"),
        ("i4", -(2**31), "-2147483648"),
    ],
)
def test_nodata_becomes_the_lowest_valid_value_of_its_band(tmp_path, dtype, stored, declared):
    bands = np.array([[[stored, 7], [9, 8]], [[30, 20], [40, stored]], [[stored] * 2] * 2], dtype)
    pixels = decode_stack([write_bands(tmp_path / "a.tif", bands, declared)]).pixels
    assert pixels.tolist() == [[[7, 7], [9, 8]], [[30, 20], [40, 20]], [[0, 0], [0, 0]]]


@pytest.mark.parametrize(("dtype", "declared"), [("u1", "255"), ("u2", "-9999"), ("u2", "none")])
def test_nodata_that_cannot_affect_the_scale_changes_nothing(tmp_path, dtype, declared):
    bands = np.array([[[255, 7], [0, 8]]] * 2, dtype)
    np.testing.assert_array_equal(
        decode_stack([write_bands(tmp_path / "a.tif", bands, declared)]).pixels, bands
    )


def test_omitted_tile_is_nodata(tmp_path):
    tiles = iter([np.full((16, 16), 7, np.int16), None])
    tags = [(42113, "s", 0, "-9999", True)]
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=(16, 32), dtype="i2", tile=(16, 16), extratags=tags)
    np.testing.assert_array_equal(decode_stack([tmp_path / "a.tif"]).pixels, np.full((1, 16, 32), 7))


def test_undeclared_nan_is_rejected(tmp_path):
    with pytest.raises(InputError, match="NaN"):
        decode_stack([write_bands(tmp_path / "a.tif", np.full((2, 2, 2), np.nan, "f4"), "-9999")])


@pytest.mark.parametrize("is_near_infrared", [True, False])
def test_fourth_band_is_alpha_only_if_it_is_mostly_opaque(tmp_path, is_near_infrared):
    band = make_noise(1, 1, 32, 32) if is_near_infrared else np.full((1, 32, 32), 255, np.uint8)
    band[:, :20] = 0
    bands = np.concatenate([RGB, band])
    options = {"photometric": "rgb", "extrasamples": ["unassalpha"], "extratags": [PIXEL_SCALE_TAG]}
    tifffile.imwrite(tmp_path / "a.tif", bands.transpose(1, 2, 0), **options)
    expected = bands if is_near_infrared else RGB * (band > 0)
    np.testing.assert_array_equal(decode_stack([tmp_path / "a.tif"]).pixels, expected)


@pytest.mark.parametrize("band_count", [1, 3])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_internal_mask_is_applied_and_overviews_are_ignored(tmp_path, dtype, band_count):
    bands = RGB[:band_count].clip(5).astype(dtype)
    is_valid = make_noise(2, 32, 32) > 50
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for is_overview, step in enumerate((1, 2)):
            values = bands[:, ::step, ::step].transpose(1, 2, 0).squeeze()
            photometric = "rgb" if band_count == 3 else "minisblack"
            writer.write(values, photometric=photometric, subfiletype=is_overview, metadata=None)
            writer.write(
                is_valid[::step, ::step], photometric="mask", subfiletype=4 + is_overview, metadata=None
            )
    expected = np.where(is_valid, bands, 0 if dtype == np.uint8 else 5)
    np.testing.assert_array_equal(decode_stack([tmp_path / "a.tif"]).pixels, expected)
