import imagecodecs
import numpy as np
import pytest
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

from tasks.data.decoding import decode_stack
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
from tasks.grouping.inference import infer_groups
from tasks.runtime.errors import InputError
from tests.tasks.image_files import load_data, make_noise

GREY = make_noise(0, 12, 20, dtype=np.uint16, max_value=4095)
RGB = make_noise(1, 12, 20, 3)


def make_dataset(**elements):
    dataset = Dataset()
    dataset.update(elements)
    return dataset


def write_dicom(path, values, photometric="MONOCHROME2", syntax=None, encode=None, **elements):
    dataset = make_dataset(SOPClassUID=uid.SecondaryCaptureImageStorage)
    dataset.file_meta = FileMetaDataset()
    dataset.set_pixel_data(values, photometric, 8 if values.itemsize == 1 else 12)
    dataset.update(elements)
    if syntax:
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.PixelData = encapsulate([bytes(encode(values))])
    path.parent.mkdir(exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def make_rescale_group(slope):
    transform = make_dataset(RescaleSlope=slope, RescaleIntercept=0)
    return make_dataset(PixelValueTransformationSequence=[transform])


@pytest.mark.parametrize(
    ("photometric", "elements", "expected"),
    [
        ("MONOCHROME2", {}, GREY),
        ("MONOCHROME2", {"RescaleSlope": 0.5, "RescaleIntercept": -1024}, GREY / 2 - 1024),
        ("MONOCHROME2", {"RescaleSlope": None, "RescaleIntercept": None}, GREY),
        ("MONOCHROME2", {"SharedFunctionalGroupsSequence": [make_rescale_group(3)]}, GREY * 3),
        ("MONOCHROME1", {}, 4095 - GREY),
        ("MONOCHROME1", {"RescaleSlope": 2, "RescaleIntercept": 10}, 8200 - 2 * GREY),
    ],
)
def test_grey_values_are_inverted_and_rescaled(tmp_path, photometric, elements, expected):
    pixels = decode_stack([write_dicom(tmp_path / "a.dcm", GREY, photometric, **elements)]).pixels
    np.testing.assert_array_equal(pixels, expected[None].astype(np.float32), strict=True)


def test_each_frame_has_its_own_rescale_slope(tmp_path):
    groups = [make_rescale_group(1), make_rescale_group(2)]
    path = write_dicom(tmp_path / "a.dcm", np.stack([GREY, GREY]), PerFrameFunctionalGroupsSequence=groups)
    np.testing.assert_array_equal(decode_stack([path]).pixels, [GREY, 2 * GREY])


@pytest.mark.parametrize(("values", "photometric"), [(GREY, "MONOCHROME2"), (RGB, "RGB")])
@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLosslessSV1, lambda values: imagecodecs.jpeg8_encode(values, lossless=True)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda values: imagecodecs.jpeg2k_encode(values, codecformat="j2k")),
        (uid.HTJ2KLossless, lambda values: imagecodecs.htj2k_encode(values, reversible=True)),
    ],
)
def test_lossless_transfer_syntaxes_round_trip(tmp_path, values, photometric, syntax, encode):
    path = write_dicom(tmp_path / "a.dcm", values, photometric, syntax, encode)
    np.testing.assert_array_equal(decode_stack([path]).pixels, np.atleast_3d(values).transpose(2, 0, 1))


def test_unsupported_transfer_syntax_is_named(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", RGB, "RGB", uid.MPEG4HP41, np.ndarray.tobytes)
    with pytest.raises(InputError, match=r"a\.dcm has the DICOM transfer syntax .*MPEG-4.* uncompressed"):
        decode_stack([path])


def test_oversized_header_is_rejected_before_decoding(tmp_path):
    with pytest.raises(InputError, match="60,000 × 60,000 px; the limit"):
        decode_stack([write_dicom(tmp_path / "a.dcm", GREY, Rows=60_000, Columns=60_000)])


def test_files_without_a_suffix_are_found_by_their_signature(tmp_path):
    names = ["a/IM0001", "a/1.2.840.7", "b/3.IMA"]
    for index, name in enumerate([*names, "b/DICOMDIR"]):
        write_dicom(tmp_path / name, GREY // (index + 1))
    (tmp_path / "a/README").write_text("text")
    assert sorted(load_data(tmp_path).ids) == sorted(names)
    assert [sample.id for sample in list_samples(tmp_path / names[0], Layout(), labelled=False).samples] == [
        "IM0001"
    ]


@pytest.mark.parametrize(("patient_count", "is_used"), [(6, True), (1, False), (2, False), (24, False)])
def test_patient_ids_are_groups_unless_they_are_constant_unique_or_the_class(
    tmp_path, patient_count, is_used
):
    for index in range(24):
        pixels = make_noise(index, 12, 20)
        write_dicom(
            tmp_path / "ab"[index % 2] / f"{index}.dcm", pixels, PatientID=f"P{index % patient_count}"
        )
    dataset, _ = infer_groups(load_data(tmp_path), 3, use_metadata=True)
    expected = [f"P{int(name[2:-4]) % patient_count}" for name in dataset.ids]
    assert dataset.groups == (expected if is_used else None)
