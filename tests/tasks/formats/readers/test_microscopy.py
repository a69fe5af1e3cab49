import struct
from unittest.mock import patch

import numpy as np
import pytest
import zarr

from tasks.data.decoding import decode_stack
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
from tasks.formats.axes import open_named_array
from tasks.runtime.errors import InputError
from tests.tasks.image_files import load_data, make_noise, write_image

FRAMES = make_noise(0, 2, 8, 8, dtype=np.uint16, max_value=4095)


def write_ome_zarr(path, values, zarr_format=3):
    axes = [{"name": name} for name in "cyx"]
    metadata = {"multiscales": [{"axes": axes, "datasets": [{"path": "full"}, {"path": "half"}]}]}
    attributes = {"ome": metadata} if zarr_format == 3 else metadata
    group = zarr.create_group(path, zarr_format=zarr_format, attributes=attributes)
    group.create_array("full", data=values, chunks=(1, 4, 8))
    group.create_array("half", data=values[:, ::2, ::2])
    return path


def write_lif(path, values, series_count=1):
    """Write `values`, uint16 of shape (channels, height, width), once for each series."""
    channel_count, height, width = values.shape
    channels = "".join(
        f'<ChannelDescription DataType="0" ChannelTag="0" Resolution="16" Min="0" Max="1" Unit="" '
        f'NameOfMeasuredQuantity="" LUTName="Gray" IsLUTInverted="0" BitInc="0" '
        f'BytesInc="{index * values[0].nbytes}"/>'
        for index in range(channel_count)
    )
    extent = 'Origin="0" Length="1" Unit="m" BitInc="0"'
    dimensions = (
        f'<DimensionDescription DimID="1" NumberOfElements="{width}" BytesInc="2" {extent}/>'
        f'<DimensionDescription DimID="2" NumberOfElements="{height}" BytesInc="{2 * width}" {extent}/>'
    )
    elements = "".join(
        f'<Element Name="s{index}"><Data><Image><ImageDescription><Channels>{channels}</Channels>'
        f"<Dimensions>{dimensions}</Dimensions></ImageDescription></Image></Data>"
        f'<Memory Size="{values.nbytes}" MemoryBlockID="M{index}"/></Element>'
        for index in range(series_count)
    )
    xml = (
        f'<LMSDataContainerHeader Version="2"><Element Name="file"><Children>{elements}</Children></Element>'
        "</LMSDataContainerHeader>"
    )
    content = struct.pack("<IIBI", 0x70, 5 + 2 * len(xml), 0x2A, len(xml)) + xml.encode("utf-16-le")
    for index in range(series_count):
        content += struct.pack("<IIBQBI", 0x70, 18, 0x2A, values.nbytes, 0x2A, 2)
        content += f"M{index}".encode("utf-16-le") + values.tobytes()
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_ome_zarr_is_read_at_full_resolution(tmp_path, zarr_format):
    path = write_ome_zarr(tmp_path / "a.ome.zarr", FRAMES, zarr_format)
    np.testing.assert_array_equal(decode_stack([path]).pixels, FRAMES, strict=True)


def test_nd2_colors_are_stored_as_blue_green_red(tmp_path):
    (tmp_path / "a.nd2").write_bytes(b"\xda\xce\xbe\n")
    with patch("tasks.formats.readers.nd2.ND2File") as file_type:
        file = file_type.return_value.__enter__.return_value
        file.configure_mock(sizes={"Y": 2, "X": 4, "S": 3}, is_legacy=False)
        file.asarray.return_value = np.tile(np.uint8([10, 20, 200]), (2, 4, 1))
        assert decode_stack([tmp_path / "a.nd2"]).pixels[:, 0, 0].tolist() == [200, 20, 10]


def test_zarr_directory_is_one_sample_in_classes_tables_and_prediction(tmp_path):
    names = ["a/1.ome.zarr", "b/field"]
    for name in names:
        write_ome_zarr(tmp_path / name, FRAMES)
    (tmp_path / "labels.csv").write_text(f"path,label\n{names[0]},a\n{names[1]},b\n")
    assert load_data(tmp_path).ids == load_data(tmp_path / "labels.csv").ids == names
    [sample] = list_samples(tmp_path / names[0], Layout(), labelled=False).samples
    assert (sample.id, sample.files) == ("1.ome.zarr", (tmp_path / names[0],))


def test_bioformats2raw_layout_must_have_one_series(tmp_path):
    zarr.create_group(tmp_path, attributes={"ome": {"bioformats2raw.layout": 3}})
    write_ome_zarr(tmp_path / "0", FRAMES)
    np.testing.assert_array_equal(decode_stack([tmp_path]).pixels, FRAMES)
    write_ome_zarr(tmp_path / "1", FRAMES)
    with pytest.raises(InputError, match="2 separate images"):
        decode_stack([tmp_path])


@pytest.mark.parametrize(("attributes", "message"), [({}, "without OME"), ({"plate": {}}, "plate or well")])
def test_zarr_store_that_is_not_one_image_is_rejected(tmp_path, attributes, message):
    zarr.create_group(tmp_path, attributes=attributes)
    with pytest.raises(InputError, match=message):
        decode_stack([tmp_path])


def test_lif_must_have_one_series(tmp_path):
    np.testing.assert_array_equal(decode_stack([write_lif(tmp_path / "a.lif", FRAMES)]).pixels, FRAMES)
    with pytest.raises(InputError, match=r"2 separate images.*bfconvert"):
        decode_stack([write_lif(tmp_path / "b.lif", FRAMES, series_count=2)])


@pytest.mark.parametrize("suffix", ["czi", "ND2", "lif", "nii.gz", "dcm"])
def test_damaged_file_is_reported_unless_a_converted_copy_exists(tmp_path, suffix):
    write_image(tmp_path / "a/1.png", make_noise(0))
    write_image(tmp_path / "b/1.png", make_noise(1))
    (tmp_path / f"b/cell.{suffix}").write_bytes(bytes(range(256)))
    with pytest.raises(InputError, match=rf"cell\.{suffix} ") as error:
        load_data(tmp_path)
    assert "\\x" not in str(error.value)
    assert str(error.value).isprintable()
    write_image(tmp_path / "b/cell.ome.tif", make_noise(2))
    assert load_data(tmp_path).skipped == {str(tmp_path / f"b/cell.{suffix}"): "a converted copy exists"}


def test_named_axes_select_the_plane_and_the_colors():
    values = make_noise(0, 4, 2, 5, 3)
    image = open_named_array({"Z": 4, "C": 2, "X": 5, "S": 3}, lambda: values)
    assert image[:3] == (2, 4, 5)
    np.testing.assert_array_equal(image.decode(), np.einsum("zcxs->cszx", values))
