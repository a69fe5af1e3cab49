import hashlib

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.data.decoding import decode_stack
from tasks.data.metadata import read_sample
from tasks.data.resize import Shape
from tasks.runtime.errors import InputError
from tests.tasks.image_files import load_data, make_noise, write_image

SIDE = 17  # More than the band count, so that no shape is ambiguous.
DECODED_DTYPES = {"u1": "u1", "i1": "i2", "u2": "u2", "i2": "i2"} | dict.fromkeys(
    ("u4", "i4", "i8", "f2", "f4", "f8"), "f4"
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    band_count=st.integers(1, 16),
    dtype=st.sampled_from(list(DECODED_DTYPES)),
    byte_order=st.sampled_from("<>"),
    memory_order=st.sampled_from("CF"),
    step=st.sampled_from([1, 2, -1]),
    layout=st.sampled_from(["npy", "npy per band", "pages", "contig", "separate"]),
    tiff_options=st.sampled_from([{}, {"tile": (16, 16)}, {"compression": "zlib", "rowsperstrip": 5}]),
)
def test_every_array_layout_preserves_the_values_and_the_digest(
    tmp_path_factory, band_count, dtype, byte_order, memory_order, step, layout, tiff_options
):
    # Wider types hold small integers, which are exact in every float type.
    limits = np.iinfo(dtype if dtype in ("u1", "i1", "u2", "i2") else "u1" if dtype == "u4" else "i1")
    expected = np.random.default_rng(band_count).integers(
        limits.min, limits.max + 1, (band_count, SIDE, SIDE)
    )
    values = np.empty((band_count, SIDE, SIDE * abs(step)), byte_order + dtype, memory_order)[..., ::step]
    values[:] = expected

    directory = tmp_path_factory.mktemp("layout")
    if layout.startswith("npy"):
        for index, array in enumerate([values] if layout == "npy" else values):
            np.save(directory / f"{index:02}.npy", array)
    else:
        planar_config = None if layout == "pages" or band_count == 1 else layout
        tifffile.imwrite(
            directory / "0.tif",
            values.transpose(1, 2, 0) if planar_config == "contig" else values,
            photometric="minisblack",
            planarconfig=planar_config,
            byteorder=byte_order,
            metadata=None,
            **tiff_options,
        )

    metadata, [pixels] = read_sample([Shape(SIDE, "pad")], sorted(map(str, directory.iterdir())))
    expected = expected.astype(DECODED_DTYPES[dtype])
    np.testing.assert_array_equal(pixels, expected, strict=True)
    content = f"{expected.shape}{expected.dtype.str}".encode() + expected.tobytes()
    assert metadata.digest == hashlib.sha256(content).hexdigest()[:32]


def test_coarse_band_is_interpolated_to_the_size_of_the_finest(tmp_path):
    fine = make_noise(0, 2, 4, dtype=np.uint16)
    files = [
        write_image(tmp_path / "B1.tif", np.uint16([[100, 500]])),
        write_image(tmp_path / "B2.tif", fine),
    ]
    assert decode_stack(files).pixels.tolist() == [[[100, 200, 400, 500]] * 2, fine.tolist()]


def test_numbered_bands_are_channels_with_the_size_of_the_finest(tmp_path):
    for sample in ("a/p", "b/q"):
        for band, side in (("B01", 4), ("B02", 8)):
            write_image(tmp_path / sample / f"tile_{band}.tif", make_noise(0, side, side))
    assert load_data(tmp_path).encoding.kind == "channels"
    assert load_data(tmp_path).median_side == 8


@pytest.mark.parametrize(("shape", "dtype"), [((4, 8), np.uint8), ((4, 4, 3), np.uint8), ((4, 4), np.uint16)])
def test_other_aspect_ratio_color_or_depth_is_not_resampled(tmp_path, shape, dtype):
    files = [
        write_image(tmp_path / "1.png", make_noise(0)),
        write_image(tmp_path / "2.png", make_noise(1, *shape, dtype=dtype)),
    ]
    with pytest.raises(InputError, match=r"2\.png is .* but 1\.png of the same sample is 8 × 8 px"):
        decode_stack(files)
