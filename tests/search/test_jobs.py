"""Extraction, heads and fine-tuning as jobs: what they reuse, and what they renew."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from PIL import Image

import ensemble
from search.execution import inputs
from search.execution.local import LocalExecutor
from search.jobs import ExtractJob
from search.storage import backbone_store
from search.strategies.cost_model import CostModel
from tasks.data import metadata
from tasks.data.dataset import load_dataset
from tasks.data.resize import Shape
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
from tasks.models.network import BATCH_PIXEL_COUNTS
from tasks.plugins import register_colorization
from tasks.runtime.errors import InputError

BATCH_SIZE = 4
FROZEN = """
backbones = ["resnet18"]
folds = 2
recipe = { size = 16, drop_stages = 2, turns = 1, frozen = true, refit = true, heads = ["kernel_rbf"] }
"""
PLUGIN = """
from tasks.plugins import register_colorization
register_colorization("edited", lambda stacks: stacks[:, {}], ordered=False)
"""


class RecordingExecutor(LocalExecutor):
    """Has `core_count` workers, lists the rows that it extracts, and dies after `max_shard_count` shards."""

    def __init__(self, core_count=1, max_shard_count=None):
        super().__init__()
        self.core_count = core_count
        self.max_shard_count = max_shard_count
        self.shards = []

    def list_nodes(self):
        return [{"CPU": self.core_count, "memory": 2**40}]

    def run_jobs(self, source):
        request_job = source.request_job

        def record_request(job_id):
            if len(self.shards) == self.max_shard_count:
                if source.has_pending_jobs():
                    return None
                raise KeyboardInterrupt
            if (request := request_job(job_id)) and isinstance(request.job, ExtractJob):
                self.shards.append(request.job.rows)
            return request

        source.request_job = record_request
        super().run_jobs(source)


@pytest.fixture
def search(command, stripes, tmp_path, monkeypatch):
    monkeypatch.setitem(BATCH_PIXEL_COUNTS, "cpu", BATCH_SIZE * 16**2)
    monkeypatch.setattr("search.postprocessing.finalize.write_report", lambda *_: None)
    (tmp_path / "frozen.toml").write_text(FROZEN)

    def run(*flags, out="run", data=stripes, batches_per_shard=3, executor=None):
        monkeypatch.setattr(CostModel, "choose_shard_size", lambda *_: batches_per_shard * BATCH_SIZE)
        arguments = data, "--out", tmp_path / out, "--config", tmp_path / "frozen.toml", *flags
        return command("search.run", *arguments, executor=executor)

    return run


def read_features(run):
    shards = map(safetensors.numpy.load_file, run.glob("features/*.safetensors"))
    return {
        key.tobytes(): row.tobytes()
        for shard in shards
        for key, row in zip(shard["pixels"], shard["features"], strict=True)
    }


def read_logits(run):
    return np.stack(pd.read_parquet(run / "logits").sort_values(["member", "sample"])["logits"])


def test_shards_workers_and_interruptions_change_neither_features_nor_logits(search, tmp_path):
    whole = RecordingExecutor()
    assert search(out="whole", batches_per_shard=12, executor=whole).returncode == 0
    assert search(batches_per_shard=1, executor=RecordingExecutor(3, max_shard_count=5)).returncode == 130
    resumed = RecordingExecutor(2)
    assert search(executor=resumed).returncode == 0
    assert list(map(len, whole.shards)) == [48]
    assert [row for shard in resumed.shards for row in shard] == list(range(5 * BATCH_SIZE, 48))
    assert read_features(tmp_path / "run") == read_features(tmp_path / "whole")
    assert np.array_equal(read_logits(tmp_path / "run"), read_logits(tmp_path / "whole"))


def test_candidates_with_one_extractor_share_its_shards(search, tmp_path):
    executor = RecordingExecutor(8)
    assert search("--seeds", 3, executor=executor).returncode == 0
    assert sum(map(len, executor.shards)) == 48
    assert len(read_logits(tmp_path / "run")) == 3 * 48


def test_a_repeated_command_decodes_only_changed_files(search, stripes, write_stripes, tmp_path, monkeypatch):
    data = shutil.copytree(stripes, tmp_path / "data")
    flags = "--test", write_stripes(tmp_path / "test", each=4, seed=3)
    first = search(*flags, data=data)
    partial_file = tmp_path / "run/weights/.x.safetensors.0123abcd.partial"
    partial_file.touch()
    decoded = []
    decode_stack = metadata.decode_stack
    monkeypatch.setattr(metadata, "decode_stack", lambda files: decoded.extend(files) or decode_stack(files))
    assert search(*flags, data=data).stdout == first.stdout
    assert decoded == []
    assert not partial_file.exists()

    Image.effect_noise((16, 16), 40).convert("P").convert("RGB").save(data / "red/p0_0.png")
    executor = RecordingExecutor()
    assert "1 added, 1 removed" in search(*flags, data=data, executor=executor).stdout
    assert decoded[0] == data / "red/p0_0.png" == decoded[1]  # For its thumbnail, and then for a shape.
    assert list(map(len, executor.shards)) == [1]


@pytest.mark.usefixtures("restore_plugin_tables")
def test_an_edited_plugin_renews_its_features_and_members(search, stripes, tmp_path):
    flags = "--plugin", tmp_path / "lab.py", "--colorizations", "edited"
    for channels, out in ([2, 2, 2], "run"), ([1, 0, 1], "run"), ([1, 0, 1], "fresh"):
        (tmp_path / "lab.py").write_text(PLUGIN.format(channels))
        assert search(*flags, out=out).returncode == 0
    assert np.array_equal(read_logits(tmp_path / "run"), read_logits(tmp_path / "fresh"))
    renewed, fresh = (ensemble.load(tmp_path / out).predict_proba(stripes) for out in ("run", "fresh"))
    assert np.array_equal(renewed, fresh)


def test_a_run_never_mixes_two_versions_of_pretrained_weights(search, tmp_path, monkeypatch):
    assert search().returncode == 0
    assert "weights/resnet18" in json.loads((tmp_path / "run/run.json").read_text())["versions"]
    republished = {name: -array for name, array in backbone_store.download_weights("resnet18").items()}
    monkeypatch.setattr(backbone_store, "download_weights", lambda _: republished)
    shutil.rmtree(tmp_path / "run/features")
    assert search("--seeds", 2).returncode == 0
    assert np.array_equal(*np.split(read_logits(tmp_path / "run"), 2))
    (tmp_path / "run/weights/resnet18-pretrained.safetensors").unlink()
    result = search("--seeds", 2)
    assert (result.returncode, "but this run used" in result.stderr) == (2, True)


def test_decoded_samples_are_evicted_and_decoded_again(stripes, monkeypatch):
    shapes = [Shape(size, "pad") for size in (16, 24, 32)]
    expected = load_dataset(list_samples(stripes, Layout()), shapes)
    dataset = load_dataset(list_samples(stripes, Layout()), [])
    monkeypatch.setattr(inputs, "MAX_CACHED_BYTES", 60_000)
    cache = inputs.StackCache()
    rng = np.random.default_rng(0)
    for _ in range(30):
        shape = shapes[rng.integers(3)]
        rows = rng.permutation(48)[: rng.integers(1, 8)]
        assert np.array_equal(cache.read_stacks(dataset, shape, rows), expected.stacks[shape][rows])
        assert cache.byte_count <= 60_000


def test_a_file_that_changes_during_a_command_is_named(write_stripes, tmp_path):
    dataset = load_dataset(list_samples(write_stripes(tmp_path, each=2), Layout()), [])
    shutil.copy(tmp_path / "red/p0_0.png", tmp_path / "blue/p1_1.png")
    with pytest.raises(InputError, match=r"blue/p1_1\.png has changed"):
        dataset.read_stacks(Shape(16, "pad"))


@pytest.mark.usefixtures("restore_plugin_tables")
def test_a_failed_shard_fails_every_candidate_of_its_extractor(search, stripes, tmp_path):
    first_stack = load_dataset(list_samples(stripes, Layout()), [Shape(16, "pad")]).stacks[Shape(16, "pad")][
        0
    ]

    def reject_first_sample(stacks):
        assert not np.array_equal(stacks[0], first_stack), "not this one"
        return stacks

    register_colorization("rejecting", reject_first_sample)
    flags = "--colorizations", "rejecting,rgb", "--seeds", 2
    result = search(*flags, batches_per_shard=1, executor=RecordingExecutor(3))
    assert (result.returncode, result.stderr.count("is missing: ")) == (1, 2)
    assert len(read_logits(tmp_path / "run")) == 2 * 48


def test_a_repeated_command_decodes_no_member_of_an_archive(search, stripes, tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "data", "zip", stripes)
    assert search(data=archive).returncode == 0
    monkeypatch.delattr(metadata, "decode_stack")
    assert search(data=archive).returncode == 0
