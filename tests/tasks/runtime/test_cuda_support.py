import subprocess
import sys

import pytest
import torch

from tasks.runtime.cuda_support import find_cuda_problem
from tasks.runtime.device import get_default_device, get_training_device, parse_device
from tasks.runtime.errors import InputError


@pytest.fixture
def install_gpus(monkeypatch):
    def install(*capabilities):
        monkeypatch.setattr("torch.backends.cuda.is_built", lambda: True)
        monkeypatch.setattr("torch.cuda.init", lambda: None)
        monkeypatch.setattr("torch.cuda.device_count", lambda: len(capabilities))
        monkeypatch.setattr("torch.cuda.get_arch_list", lambda: ["sm_75", "sm_80", "sm_100a", "compute_120"])
        monkeypatch.setattr("torch.cuda.get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr("torch.cuda.get_device_name", lambda index: f"Card {index}")

    return install


@pytest.mark.parametrize(
    ("capability", "is_usable"),
    [((6, 0), False), ((6, 1), False), ((7, 0), False), ((7, 5), True), ((8, 9), True), ((9, 0), False),
     ((10, 0), True), ((13, 0), True)],
)  # fmt: skip
def test_a_gpu_is_usable_only_if_pytorch_has_kernels_for_it(install_gpus, capability, is_usable):
    install_gpus(capability)
    assert (find_cuda_problem() is None) == is_usable
    assert get_default_device().type == ("cuda" if is_usable else "cpu")


def test_a_trial_on_a_gpu_without_kernels_names_the_gpu_and_does_not_use_the_cpu(install_gpus):
    install_gpus((7, 0))
    with pytest.raises(InputError, match=r"no CUDA kernels for GPU 0, Card 0 \(compute capability 7\.0\)"):
        get_training_device(gpu=True)


def test_a_device_index_selects_among_gpus(install_gpus):
    install_gpus((6, 1), (8, 6))
    assert parse_device("cuda:1") == torch.device("cuda", 1)
    with pytest.raises(InputError, match="highest GPU index is 1"):
        parse_device("cuda:2")
    with pytest.raises(InputError, match="Unknown device 'gpu0'"):
        parse_device("gpu0")


def test_an_old_driver_is_reported_with_the_required_version(install_gpus, monkeypatch):
    def initialize():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update")

    install_gpus((8, 0))
    monkeypatch.setattr("torch.cuda.init", initialize)
    monkeypatch.setattr("torch.version.cuda", "13.2")
    assert "too old (found version 12040)" in find_cuda_problem()
    assert "version 580 or later" in find_cuda_problem()


def test_a_failed_deferred_call_is_reported_and_the_cpu_is_used(install_gpus, monkeypatch):
    def initialize():
        cause = RuntimeError("device >= 0 && device < num_gpus INTERNAL ASSERT FAILED")
        raise torch.cuda.DeferredCudaCallError("CUDA call failed lazily at initialization") from cause

    install_gpus((8, 0))
    monkeypatch.setattr("torch.cuda.init", initialize)
    assert get_default_device().type == "cpu"
    with pytest.raises(InputError, match=r"num_gpus INTERNAL ASSERT FAILED\. Check that CUDA_VISIBLE"):
        parse_device("cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_checking_a_gpu_creates_no_context():
    code = "import torch; from tasks.runtime.device import get_default_device as get_device; "
    code += "print(get_device(), torch._C._cuda_hasPrimaryContext(0))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["cuda", "False"]
