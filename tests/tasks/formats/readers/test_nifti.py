import nibabel
import numpy as np
import pytest

from tasks.data.decoding import decode_stack
from tests.tasks.image_files import load_data, make_noise

FRAMES = make_noise(0, 6, 4, 5, dtype=np.int16, max_value=999)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "A.NII.GZ"])
@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_slices_and_time_points_become_rescaled_frames(tmp_path, name, image_class):
    volume = image_class(FRAMES.reshape(2, 3, 4, 5).T, np.eye(4))
    volume.header.set_slope_inter(0.5, -10)
    volume.to_filename(tmp_path / name)
    np.testing.assert_array_equal(decode_stack([tmp_path / name]).pixels, FRAMES / 2 - 10)


def test_single_slice_along_the_first_axis_is_one_image(tmp_path):
    nibabel.Nifti1Image(FRAMES[0].T[None], np.eye(4)).to_filename(tmp_path / "a.nii")
    np.testing.assert_array_equal(decode_stack([tmp_path / "a.nii"]).pixels, FRAMES[:1])


def test_sheet_finds_volumes_of_mixed_types_by_their_stem(tmp_path):
    for name, dtype in (("p1", np.int16), ("p2", np.float64)):
        nibabel.Nifti1Image(FRAMES.T.astype(dtype), np.eye(4)).to_filename(tmp_path / f"{name}.nii.gz")
    (tmp_path / "labels.csv").write_text("id,label\np1,a\np2,b\n")
    assert load_data(tmp_path / "labels.csv").ids == ["p1.nii.gz", "p2.nii.gz"]
