import numpy as np
import pytest
import tifffile

from tasks.data.dataset import read_stack
from tasks.runtime.errors import InputError
from tests.tasks.image_files import IMAGE_SIZE, get_sorted_samples, load_data, make_noise

CHANNELS = ("nuclei", "actin", "tubulin")  # Not in alphabetical order.
STACKS = {
    name: make_noise(seed, 3, IMAGE_SIZE, IMAGE_SIZE, dtype=np.uint16)
    for seed, name in enumerate(["a/s1", "a/s2", "b/s3"])
}


def format_ome_xml(body, uuid):
    schema = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
    return f'<?xml version="1.0"?><OME xmlns="{schema}" UUID="urn:uuid:{uuid}">{body}</OME>'


def write_ome_set(stem, stack, companion):
    stem.parent.mkdir(parents=True, exist_ok=True)
    names = [f"{stem.name}_{channel}.ome.tif" for channel in CHANNELS]
    planes = "".join(
        f'<TiffData FirstC="{index}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{name}">urn:uuid:{name}</UUID></TiffData>'
        for index, name in enumerate(names)
    )
    sizes = f'SizeX="{IMAGE_SIZE}" SizeY="{IMAGE_SIZE}" SizeC="3" SizeZ="1" SizeT="1"'
    body = (
        f'<Image ID="Image:0"><Pixels DimensionOrder="XYCZT" Type="uint16" {sizes}>{planes}</Pixels></Image>'
    )
    if companion:
        stem.with_suffix(".companion.ome").write_text(format_ome_xml(body, "companion"))
        body = f'<BinaryOnly MetadataFile="{stem.name}.companion.ome" UUID="urn:uuid:companion"/>'
    for name, plane in zip(names, stack, strict=True):
        tifffile.imwrite(
            stem.with_name(name), plane, description=format_ome_xml(body, name), metadata=None, kind="generic"
        )


@pytest.fixture(params=[False, True], ids=["metadata in each file", "companion file"])
def ome_directory(tmp_path, request):
    for name, stack in STACKS.items():
        write_ome_set(tmp_path / name, stack, companion=request.param)
    return tmp_path


EXPECTED = sorted((name[0], stack.tolist()) for name, stack in STACKS.items())


def test_the_files_of_one_image_are_one_sample_in_channel_order(ome_directory):
    dataset = load_data(ome_directory)
    assert get_sorted_samples(dataset) == EXPECTED
    assert dataset.encoding.kind == "channels"


def test_any_file_of_a_set_resolves_to_the_whole_image(ome_directory):
    rows = [f"{name}_{channel}.ome.tif,{name[0]}" for name in STACKS for channel in CHANNELS[1:]]
    (ome_directory / "labels.csv").write_text("\n".join(["file,label", *rows]))
    assert get_sorted_samples(load_data(ome_directory / "labels.csv")) == EXPECTED
    np.testing.assert_array_equal(read_stack(ome_directory / "a/s1_tubulin.ome.tif")[0], STACKS["a/s1"])


def test_set_in_a_separate_directory_is_one_sample(tmp_path):
    for name, stack in STACKS.items():
        write_ome_set(tmp_path / name / "image", stack, companion=False)
    assert get_sorted_samples(load_data(tmp_path)) == EXPECTED


@pytest.mark.parametrize("channel", CHANNELS)
def test_missing_file_is_reported_once_and_not_read_as_a_blank_plane(ome_directory, channel):
    (ome_directory / f"a/s2_{channel}.ome.tif").unlink()
    with pytest.raises(InputError, match=rf"^\S+s2_{channel}.ome.tif is missing[^\n]*$"):
        load_data(ome_directory)


def test_renamed_file_of_a_set_is_rejected(ome_directory):
    (ome_directory / "a/s2_actin.ome.tif").rename(ome_directory / "a/other.ome.tif")
    with pytest.raises(InputError, match=r"other\.ome\.tif was renamed"):
        load_data(ome_directory)


def test_missing_companion_file_is_reported(tmp_path):
    for name, stack in STACKS.items():
        write_ome_set(tmp_path / name, stack, companion=True)
    (tmp_path / "a/s1.companion.ome").unlink()
    with pytest.raises(InputError, match=r"s1\.companion\.ome, which is missing"):
        load_data(tmp_path)


def test_a_whole_image_in_one_file_may_be_renamed(tmp_path):
    tifffile.imwrite(
        tmp_path / "old.ome.tif", STACKS["a/s1"], photometric="minisblack", metadata={"axes": "CYX"}
    )
    renamed = (tmp_path / "old.ome.tif").rename(tmp_path / "new.tif")
    np.testing.assert_array_equal(read_stack(renamed)[0], STACKS["a/s1"])
