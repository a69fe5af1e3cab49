"""The CUDA paths on a simulated GPU. test_simulated_cuda.py runs this file in a process of its own."""

import gc

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import ensemble
from tasks.inference import batches
from tasks.runtime.cuda_support import find_cuda_problem, has_nvidia_gpu
from tasks.runtime.device import get_default_device, parse_device
from tests.ensemble.conftest import write_run  # noqa: F401
from tests.gpu.simulated_cuda import CUDA, install_gpu
from tests.tasks.training.test_cuda_graph import HostCopy, Synchronize, create_trainer, train_and_flatten


@pytest.fixture(scope="module")
def installed_gpu():
    return install_gpu()


@pytest.fixture(autouse=True)
def gpu(installed_gpu):
    installed_gpu.reset()
    return installed_gpu


@pytest.fixture(scope="module")
def new_images(write_stripes, tmp_path_factory):
    return write_stripes(tmp_path_factory.mktemp("new"), 8, seed=1)


@pytest.fixture(scope="module")
def run(installed_gpu, write_run, write_stripes, tmp_path_factory):  # noqa: F811
    tuned = {"turns": 2, "heads": ("linear", "ridge")}
    frozen = {"frozen": True, "heads": ("ridge",)}
    return write_run(
        tmp_path_factory.mktemp("run"), write_stripes(tmp_path_factory.mktemp("d")), [tuned, frozen]
    )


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


def test_predict_matches_the_cpu(gpu, command, run, new_images, cpu_probabilities, tmp_path):
    result = command("ensemble.predict", run, new_images, "--out", tmp_path / "predictions.csv")
    assert result.returncode == 0, result.stderr
    assert gpu.has_context
    confidences = pd.read_csv(tmp_path / "predictions.csv")["confidence"]
    np.testing.assert_allclose(confidences, cpu_probabilities.max(1), atol=1e-3)


def test_prediction_holds_one_network_at_a_time_and_none_afterwards(gpu, run, new_images):
    classifier = ensemble.load(run)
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
    gpu, run, new_images, cpu_probabilities, caplog, free_fraction, context_error, uses_cpu
):
    classifier = ensemble.load(run)
    classifier.predict_proba(new_images)
    gpu.capacity_bytes = gpu.allocated_bytes + free_fraction * (gpu.peak_bytes - gpu.allocated_bytes)
    gpu.context_error = context_error
    batches._log_fallback_once.cache_clear()
    with caplog.at_level("INFO", "ensemble_search"):
        np.testing.assert_allclose(classifier.predict_proba(new_images), cpu_probabilities, atol=1e-4)
    assert caplog.text.count("is full or in exclusive use") == uses_cpu


def test_another_cuda_error_is_not_hidden(gpu, run, new_images):
    gpu.context_error = "an illegal memory access was encountered"
    with pytest.raises(RuntimeError, match="illegal memory access"):
        ensemble.load(run).predict_proba(new_images)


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
