"""Directories of Parquet shards, as Hugging Face data sets have them."""

import pytest

from tasks.runtime.errors import InputError
from tests.tasks.discovery.test_ambiguity import follow_advice, list_valid_samples
from tests.tasks.discovery.test_containers import write_parquet
from tests.tasks.image_files import write_noise_images


def write_shards(root, *names, **columns):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_parquet(root, name=f"{name}.parquet", **columns)
    return root


def list_shard_names(manifest):
    return sorted({sample.id.rpartition("/")[0] for sample in manifest.samples})


@pytest.mark.parametrize(
    "name", ["{0}/{0}-00000-of-00001", "data/{0}-00000-of-00001-4f1c09e3", "default/{0}/0000", "{0}"]
)
def test_the_test_shard_is_recognized_next_to_a_stray_image(tmp_path, name):
    write_shards(tmp_path, name.format("train"), name.format("test"))
    manifest = list_valid_samples(
        write_noise_images(tmp_path, ["banner.png", "assets/logo.png", "figures/1.png"])
    )
    assert list_shard_names(manifest) == [name.format("train")]
    assert list_shard_names(manifest.test) == [name.format("test")]
    assert str(tmp_path / "banner.png") in manifest.diagnostics.skipped


def test_a_shard_of_an_unknown_split_stops(tmp_path):
    write_shards(tmp_path, "data/train-00000-of-00001", "data/eval-00000-of-00001")
    tested, merged, omitted = follow_advice(tmp_path, "data/eval is not train")
    assert list_shard_names(tested.test) == ["data/eval-00000-of-00001"]
    assert (len(tested.samples), len(merged.samples), len(omitted.samples)) == (8, 16, 8)


def test_a_missing_shard_stops(tmp_path):
    write_shards(tmp_path, "train-00000-of-00003", "train-00002-of-00003")
    [manifest] = follow_advice(tmp_path, "lacks 1 of 3 shards: train-00001-of-00003")
    assert len(manifest.samples) == 16


def test_configurations_are_merged_only_on_request(tmp_path):
    write_shards(tmp_path, "small/train-00000-of-00001", "large/train-00000-of-00001")
    [merged] = follow_advice(tmp_path, "several configurations: large/train, small/train")
    assert (len(merged.samples), len(list_valid_samples(tmp_path / "small").samples)) == (16, 8)
    write_shards(tmp_path, "small/test-00000-of-00001", "large/test-00000-of-00001")
    with pytest.raises(InputError, match="several configurations"):
        list_valid_samples(tmp_path, test_split="test")


def test_an_unlabelled_test_shard_is_skipped(tmp_path):
    manifest = list_valid_samples(write_shards(write_shards(tmp_path, "train"), "test", label=[-1] * 8))
    assert (len(manifest.samples), manifest.test) == (8, None)
    assert list(manifest.diagnostics.skipped.values()) == ["no label"] * 8
