"""The CUDA paths on a simulated GPU. test_simulated_cuda.py runs this file in a process of its own."""

import gc
import json
import shutil
import time

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import ensemble
from search.config.settings import Settings
from search.execution.local import LocalExecutor
from search.pipeline import run_pipeline
from tasks.colorizations.builtin import COLORIZATIONS
from tasks.inference import batches
from tasks.models.transforms import apply_transforms, sample_affine_matrices
from tasks.recipe import Recipe
from tasks.runtime.cuda_support import find_cuda_problem, has_nvidia_gpu
from tasks.runtime.device import get_default_device, parse_device
from tests.gpu.simulated_cuda import CUDA, install_gpu
from tests.tasks.training.test_cuda_graph import HostCopy, Synchronize, create_trainer, train_and_flatten

SETTINGS = {
    "backbones": ["resnet18"],
    "folds": 2,
    "method": "average_all",
    "recipe": {"size": 16, "drop_stages": 3, "turns": 1},
    "recipes": {
        "tuned": {"epochs": 2, "batch": 8, "heads": ["linear", "ridge"]},
        "frozen": {"frozen": True, "refit": True, "heads": ["kernel_rbf"]},
    },
}


@pytest.fixture(scope="module")
def installed_gpu():
    return install_gpu()


@pytest.fixture(autouse=True)
def gpu(installed_gpu):
    installed_gpu.reset()
    return installed_gpu


@pytest.fixture(scope="module")
def new_images(write_stripes, tmp_path_factory):
    return write_stripes(tmp_path_factory.mktemp("new"), 4, seed=1)


@pytest.fixture(scope="module")
def data(write_stripes, tmp_path_factory):
    return write_stripes(tmp_path_factory.mktemp("data"), 16)


@pytest.fixture(scope="module")
def run(installed_gpu, data, new_images, tmp_path_factory):
    installed_gpu.reset()
    run = tmp_path_factory.mktemp("run")
    search_on_gpu(data, run, new_images)
    assert installed_gpu.replay_count == 1 + 2 * 4  # The graph's check, and the steps of two folds.
    return run


def search_on_gpu(data, run, test):
    executor = LocalExecutor(torch.device("cuda"))
    assert run_pipeline(data, run, Settings(**SETTINGS), test, time.monotonic(), executor) == []
    assert "Traceback" not in (run / "ray.log").read_text()


def assert_test_predictions_match(run, probabilities):
    table = pd.read_csv(run / "test.csv")
    np.testing.assert_allclose(table["confidence"], probabilities.max(1), atol=1e-3)


@pytest.fixture(scope="module")
def classifier(run):
    return ensemble.load(run)


@pytest.fixture(scope="module")
def cpu_probabilities(run, new_images):
    return ensemble.load(run, gpu=False).predict_proba(new_images)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda values: values + torch.ones(2), "same device"),
        (lambda values: torch.cat([torch.ones(2), values[1:]]), "same device"),
        (lambda values: torch.ones(2)[values.long()], "same device"),
        (lambda values: np.asarray(values * 2), "to numpy"),
        (lambda values: values.normal_(generator=torch.Generator()), "generator"),
        (lambda values: values.repeat(1000), "out of memory"),
    ],
)
def test_the_simulation_raises_where_cuda_does(gpu, fault, message):
    gpu.capacity_bytes = gpu.allocated_bytes + 1000
    with pytest.raises((RuntimeError, TypeError), match=message):
        fault(torch.ones(2, device="cuda"))


def test_checking_the_gpu_creates_no_context(gpu):
    assert has_nvidia_gpu()
    assert find_cuda_problem() is None
    assert get_default_device().type == "cuda"
    assert parse_device("cuda:0") == CUDA
    assert not gpu.has_context


def test_a_replayed_graph_trains_like_the_eager_step(gpu):
    trainer = create_trainer("cuda")
    assert trainer.eager_reason is None
    gpu.reset()
    replayed = train_and_flatten(trainer)
    assert gpu.replay_count == 4  # Two epochs of two batches.
    for layer in HostCopy(), Synchronize():
        trainer = create_trainer("cuda", layer)
        assert "not permitted when stream is capturing" in trainer.eager_reason
    torch.testing.assert_close(train_and_flatten(trainer), replayed)


@pytest.mark.parametrize("name", COLORIZATIONS)
def test_every_colorization_can_be_captured(name):
    generator = torch.Generator().manual_seed(0)
    channels = torch.randint(256, (2, 3, 8, 8), generator=generator).byte()
    inputs = channels, torch.tensor([0, 1]), sample_affine_matrices(Recipe(), 2, generator)[1]
    gpu_inputs = [tensor.cuda() for tensor in inputs]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        images = apply_transforms(COLORIZATIONS[name], *gpu_inputs)
    torch.testing.assert_close(images.cpu(), apply_transforms(COLORIZATIONS[name], *inputs))


def test_a_search_scores_the_test_data_like_the_cpu(run, cpu_probabilities):
    assert len(json.loads((run / "ensemble.json").read_text())["members"]) == 3
    assert_test_predictions_match(run, cpu_probabilities)


def test_an_update_scores_new_samples_without_training(gpu, run, data, new_images, write_stripes, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    data = shutil.copytree(data, tmp_path / "data")
    for path in write_stripes(tmp_path / "added", 2, seed=2).glob("*/*"):
        path.rename(data / path.parent.name / f"added-{path.name}")
    gpu.reset()
    search_on_gpu(data, run, new_images)
    assert gpu.has_context
    assert gpu.replay_count == 0
    assert len(pd.read_parquet(run / "logits")) == 3 * 36
    assert_test_predictions_match(run, ensemble.load(run, gpu=False).predict_proba(new_images))


def test_predict_matches_the_cpu(gpu, command, run, new_images, cpu_probabilities, tmp_path):
    result = command("ensemble.predict", run, new_images, "--out", tmp_path / "predictions.csv")
    assert result.returncode == 0, result.stderr
    assert gpu.has_context
    confidences = pd.read_csv(tmp_path / "predictions.csv")["confidence"]
    np.testing.assert_allclose(confidences, cpu_probabilities.max(1), atol=1e-3)


def test_prediction_holds_one_network_at_a_time_and_none_afterwards(gpu, classifier, new_images):
    initial_bytes = gpu.allocated_bytes
    gc.disable()  # Memory must not wait for the collector.
    try:
        classifier.predict_proba([next(new_images.glob("*/*"))])
    finally:
        gc.enable()
    network_bytes = count_network_bytes(classifier)
    assert network_bytes <= gpu.peak_bytes - initial_bytes < 2 * network_bytes
    assert gpu.allocated_bytes == initial_bytes


def count_network_bytes(classifier):
    """Return the size of the largest network."""
    return max(
        sum(tensor.nbytes for tensor in model.network.state_dict().values())
        for models in classifier.models.values()
        for model in models.load_models(3)
    )


@pytest.fixture(scope="module")
def required_bytes(installed_gpu, classifier, new_images):
    """Return the peak memory of classifying `new_images` in one batch."""
    gc.collect()
    installed_gpu.reset()
    classifier.predict_proba(new_images)
    return installed_gpu.peak_bytes - installed_gpu.allocated_bytes


@pytest.mark.parametrize(
    ("free_fraction", "context_error", "uses_cpu"),
    [
        (0.8, None, False),
        (0.01, None, True),
        (1, "out of memory", True),
        (1, "CUDA-capable device(s) is/are busy or unavailable", True),
    ],
)
def test_a_full_gpu_predicts_in_smaller_batches_or_on_the_cpu(
    gpu,
    classifier,
    new_images,
    cpu_probabilities,
    required_bytes,
    caplog,
    free_fraction,
    context_error,
    uses_cpu,
):
    gpu.capacity_bytes = gpu.allocated_bytes + free_fraction * required_bytes
    gpu.context_error = context_error
    batches._log_fallback_once.cache_clear()
    with caplog.at_level("INFO", "ensemble_search"):
        np.testing.assert_allclose(classifier.predict_proba(new_images), cpu_probabilities, atol=1e-4)
    assert caplog.text.count("is full or in exclusive use") == uses_cpu


def test_another_cuda_error_is_not_hidden(gpu, classifier, new_images):
    gpu.context_error = "an illegal memory access was encountered"
    with pytest.raises(RuntimeError, match="illegal memory access"):
        classifier.predict_proba(new_images)


def test_explain_matches_the_cpu_also_on_a_full_gpu(gpu, command, run, new_images, tmp_path):
    def draw_heat_map(*flags):
        result = command("ensemble.explain", run, min(new_images.glob("*/*")), "--out", tmp_path, *flags)
        assert result.returncode == 0, result.stderr
        return np.array(Image.open(next(tmp_path.glob("heat_maps/*"))), float)

    expected = draw_heat_map("--device", "cpu")
    assert not gpu.has_context
    np.testing.assert_allclose(draw_heat_map(), expected, atol=2)
    assert gpu.has_context
    gpu.capacity_bytes = 0
    np.testing.assert_allclose(draw_heat_map(), expected, atol=2)
