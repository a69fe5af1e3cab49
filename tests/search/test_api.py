"""A search from Python, in a Ray session that the caller has started."""

import os

import numpy as np
import pandas as pd
import pytest
import torch

import ensemble
from search import InputError, run_search
from search.execution.ray.session import connect_ray
from tasks.runtime.resources import get_core_count


def create_stacks(sample_count, seed):
    labels = np.arange(sample_count) % 2 * 7
    frames = np.random.default_rng(seed).integers(1000, 2000, (sample_count, 5, 16, 16), np.uint16)
    frames[labels > 0, -1, 4:12, 4:12] += 1500
    return frames, labels


def get_process_state():
    return {
        "seed": torch.initial_seed(),
        "random_state": torch.get_rng_state().tolist(),
        "thread_count": torch.get_num_threads(),
        "environment": dict(os.environ),
    }


@pytest.fixture
def distinct_thread_count():
    """Set a thread count that a search would never choose."""
    original = torch.get_num_threads()
    torch.set_num_threads(get_core_count() + 1)
    yield
    torch.set_num_threads(original)


@pytest.mark.usefixtures("single_core", "distinct_thread_count")
def test_a_search_on_arrays_preserves_the_callers_ray_and_process_state(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("search.postprocessing.student.MAX_EPOCHS", 1)
    frames, labels = create_stacks(48, 0)
    test_frames, test_labels = create_stacks(20, 1)
    with connect_ray(None, tmp_path / "ray.log"):
        import ray

        arguments = {
            "labels": labels,
            "groups": np.arange(48) // 6,
            "test": test_frames,
            "test_labels": test_labels,
        }
        expected_state = get_process_state()
        run_search(
            frames,
            tmp_path / "run",
            config=tiny,
            colorizations=["channels"],
            epochs=8,
            distill=True,
            **arguments,
        )
        assert get_process_state() == expected_state
        assert ray.get(ray.put("alive")) == "alive"
    assert (tmp_path / "run/distilled/ensemble.json").is_file()
    samples = pd.read_parquet(tmp_path / "run/samples.parquet")
    assert samples.groupby("group")["fold"].nunique().tolist() == [1] * 8
    classifier = ensemble.load(tmp_path / "run")
    assert list(classifier.classes_) == ["0", "7"]
    accuracy = np.mean(classifier.predict(test_frames) == test_labels.astype(str))
    assert accuracy == pytest.approx(classifier.ensemble.test.accuracy)
    assert accuracy > 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Give labels with arrays"),
        ({"labels": [0, 1]}, "4 samples, but 2 labels"),
        ({"labels": [0, 1, 0, 1], "groups": "patient"}, "one value per sample"),
        ({"labels": [0, 1, 0, 1], "budgett": "1m"}, "budgett: no such setting"),
    ],
)
def test_invalid_arguments_are_named_and_create_no_directory(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        run_search(create_stacks(4, 0)[0], tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()
