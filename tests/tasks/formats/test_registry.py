import subprocess
import sys

import pytest

from tasks.data.decoding import decode_stack
from tasks.runtime.errors import InputError
from tests.tasks.image_files import load_data, write_noise_images

HDF5_HEADER = b"\x89HDF\r\n\x1a\n"


def test_reading_png_files_imports_no_other_reader(tmp_path):
    script = """
import pathlib, sys
import tasks.check
from tasks.data.decoding import decode_stack
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples

decode_stack(list_samples(pathlib.Path(sys.argv[1]), Layout()).samples[0].files)
print(sorted(sys.modules.keys() & {"tifffile", "pydicom", "nibabel", "czifile", "nd2", "liffile", "zarr"}))
"""
    command = [sys.executable, "-c", script, write_noise_images(tmp_path, ["a/1.png", "b/1.png"])]
    assert subprocess.check_output(command, text=True, timeout=60) == "[]\n"


@pytest.mark.parametrize(
    ("name", "module", "library"),
    [
        ("a.czi", "czi", "czifile"),
        ("a.nd2", "nd2", "nd2"),
        ("a.lif", "lif", "liffile"),
        ("a.zarr", "ome_zarr", "zarr"),
    ],
)
def test_missing_extra_is_reported_with_the_install_command(tmp_path, monkeypatch, name, module, library):
    monkeypatch.delitem(sys.modules, f"tasks.formats.readers.{module}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    (tmp_path / name).write_bytes(b"content")
    with pytest.raises(InputError, match=rf'{name} .*{library}.*pip install "\.\[microscopy\]"'):
        decode_stack([tmp_path / name])


@pytest.mark.parametrize(
    ("suffix", "message"),
    [("h5", r"HDF5 files are not read \(2\).* Save each"), ("mat", "MATLAB"), ("xyz", r"\.xyz \(2\)")],
)
def test_directory_of_another_format_is_reported_by_name(tmp_path, suffix, message):
    for label in "ab":
        (tmp_path / label).mkdir()
        (tmp_path / label / f"1.{suffix}").write_bytes(HDF5_HEADER)
    with pytest.raises(InputError, match=message):
        load_data(tmp_path)


def test_hdf5_file_beside_images_is_skipped_by_name(tmp_path):
    (path := write_noise_images(tmp_path, ["a/1.png", "b/1.png"]) / "model.h5").write_bytes(HDF5_HEADER)
    assert load_data(tmp_path).skipped == {str(path): "HDF5 files are not read"}


def test_format_under_a_wrong_suffix_is_named(tmp_path):
    (tmp_path / "a.png").write_bytes(HDF5_HEADER)
    with pytest.raises(InputError, match=r"a\.png has an unsupported format\. HDF5"):
        decode_stack([tmp_path / "a.png"])
