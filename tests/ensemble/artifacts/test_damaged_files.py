import json
import shutil
import zlib

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from ensemble.artifacts.run_record import read_run_record
from ensemble.pool.readers import read_pool
from search.config.settings import Settings
from search.storage.backend import Store
from search.storage.run_data import RunData
from search.storage.run_directory import RunDirectory
from tasks.data.dataset import load_dataset
from tasks.data.resize import Shape
from tasks.discovery.scan import list_samples
from tasks.runtime.errors import InputError


@pytest.fixture
def run(image_run, tmp_path):
    return shutil.copytree(image_run, tmp_path / "run")


@pytest.fixture
def open_run(run, image_directories):
    dataset = load_dataset(
        list_samples(image_directories[0], read_run_record(run).layout), {Shape(16, "pad")}
    )
    return lambda: RunDirectory(Store(run, run), RunData(dataset, np.arange(48) % 2), Settings())


@pytest.fixture
def collect_errors(command, run, image_directories, tmp_path):
    def collect():
        results = [
            command("ensemble.predict", run, image_directories[1], "--out", tmp_path / "out"),
            command("ensemble.export", run, "--out", tmp_path / "out"),
        ]
        assert [result.returncode for result in results] == [2, 2]
        return [result.stderr for result in results]

    return collect


def zero_bytes(content, start):
    return content[:start] + bytes(len(content[start : start + 64])) + content[start + 64 :]


def find_tuned_weights(run):
    member = json.loads((run / "ensemble.json").read_text())["members"][0]["name"]
    return run / "weights" / f"{member.removesuffix('-linear')}-fold1.safetensors"


def read_metadata(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def test_the_checksum_is_the_crc32_of_the_tensor_data(run):
    path = find_tuned_weights(run)
    size = sum(array.nbytes for array in load_file(path).values())
    assert int(read_metadata(path)["crc32"], 16) == zlib.crc32(path.read_bytes()[-size:])


@pytest.mark.parametrize("position", [0, 0.5])
@pytest.mark.parametrize(("is_shared", "trial_count"), [(False, 1), (True, 4)])
def test_zeroed_weights_are_named_and_retrained(
    run, open_run, collect_errors, position, is_shared, trial_count
):
    path = next(run.glob("weights/*-pretrained*")) if is_shared else find_tuned_weights(run)
    path.write_bytes(zero_bytes(path.read_bytes(), int(position * path.stat().st_size)))
    for message in collect_errors():
        assert f"{path} is missing or damaged" in message
    assert len(open_run().damaged_paths) == trial_count


def test_zeroed_logits_never_give_other_scores(run, open_run):
    expected = read_pool(run)
    path = min(run.glob("logits/*"))
    content = path.read_bytes()
    detected_count = 0
    for start in range(0, len(content), 61):
        path.write_bytes(zero_bytes(content, start))
        try:
            pool = read_pool(run)
        except InputError as error:
            message = str(error)
        else:  # The bytes were statistics, or a column that selection does not read.
            assert pool.members == expected.members
            np.testing.assert_array_equal(pool.logits, expected.logits)
            continue
        assert f"{path} is damaged" in message
        assert open_run().damaged_paths == [path]
        detected_count += 1
    assert detected_count > 20


def test_an_unknown_head_is_named_and_its_trial_is_kept(run, open_run, collect_errors):
    path = find_tuned_weights(run)
    save_file(load_file(path), path, {"candidate": read_metadata(path)["candidate"].replace("ridge", "svm")})
    for message in collect_errors():
        assert f"{path} uses the head 'svm', which this installation lacks" in message
    with pytest.raises(InputError, match="Upgrade ensemble-search"):
        open_run()


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_weights_without_metadata_are_named(run, open_run, collect_errors, metadata):
    path = find_tuned_weights(run)
    save_file(load_file(path), path, metadata)
    for message in collect_errors():
        assert f"{path} is missing or damaged: its metadata has no 'candidate'" in message
    assert [file.stem for file in open_run().damaged_paths] == [path.stem]


def test_a_head_without_arrays_is_named(command, run, image_directories, tmp_path):
    path = find_tuned_weights(run)
    arrays = {name.replace("ridge/", "svm/"): array for name, array in load_file(path).items()}
    save_file(arrays, path, {"candidate": read_metadata(path)["candidate"]})
    result = command("ensemble.predict", run, image_directories[1], "--out", tmp_path / "p.csv")
    assert result.returncode == 2
    assert f"{path} has no arrays for its head 'ridge'" in result.stderr
