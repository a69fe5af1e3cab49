"""On a CPU, a function that imitates `capture_step` replaces CUDA."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tasks.backbones.pretrained import download_weights
from tasks.models.network import Network
from tasks.recipe import Candidate, Recipe
from tasks.training.trainer import Trainer

IMAGES = torch.randint(256, (16, 3, 16, 16), generator=torch.Generator().manual_seed(0)).byte()
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class HostCopy(nn.Module):
    def forward(self, inputs):
        return inputs * torch.tensor([1.0]).to(inputs.device)


class Synchronize(nn.Module):
    def forward(self, inputs):
        return inputs * (inputs.isfinite().all().item())


def create_trainer(device="cpu", extra_layer=None):
    recipe = Recipe(size=16, drop_stages=2, epochs=2, batch=8, neck=4)
    candidate = Candidate(colorization="rgb", backbone="resnet18", recipe=recipe, seed=0)
    network = Network(candidate, 3, 2, download_weights("resnet18"))
    network.trunk.model.act1 = nn.Sequential(nn.ReLU(), nn.Dropout(0.1), extra_layer or nn.Identity())
    return Trainer(network, IMAGES, torch.device(device))


def train_and_flatten(trainer, seed=0):
    indices = torch.arange(len(IMAGES))
    trainer.fit(IMAGES, torch.eye(2)[indices % 2], indices, torch.ones(len(indices)), seed)
    return torch.cat([value.flatten().float().cpu() for value in trainer.network.state_dict().values()])


def capture_correctly(trainer, step):
    return lambda: step()


def fail_capture(trainer, step):
    raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture\nDetails")


def capture_nothing(trainer, step):
    return lambda: None


def freeze_input(name):
    def capture(trainer, step):
        buffer = getattr(trainer, name)
        frozen = buffer.clone()

        def replay():
            current = buffer.clone()
            buffer.copy_(frozen)
            step()
            buffer.copy_(current)

        return replay

    return capture


@pytest.mark.parametrize(
    ("capture", "expected_reason"),
    [
        (capture_correctly, None),
        (fail_capture, "Cannot copy between CPU and CUDA tensors during CUDA graph capture"),
        (capture_nothing, "differs from the eager step's by 100%"),
        (freeze_input("channels"), "differs from the eager step"),
        (freeze_input("learning_rates"), "differs from the eager step"),
    ],
)
def test_the_eager_step_replaces_a_graph_that_fails_or_mismatches(monkeypatch, capture, expected_reason):
    trainer = create_trainer()

    def capture_step(step, generator):
        for _ in range(3):
            step()
        return capture(trainer, step)

    monkeypatch.setattr("tasks.training.trainer.capture_step", capture_step)
    trainer.enable_graph()
    assert expected_reason in trainer.eager_reason if expected_reason else trainer.eager_reason is None
    assert torch.equal(train_and_flatten(trainer), train_and_flatten(create_trainer()))


def test_concurrent_trials_share_no_random_state():
    global_state = torch.get_rng_state()
    expected = [train_and_flatten(create_trainer(), seed) for seed in (1, 2)]
    with ThreadPoolExecutor(2) as threads:
        actual = list(threads.map(train_and_flatten, [create_trainer(), create_trainer()], (1, 2)))
    assert all(map(torch.equal, actual, expected, strict=True))
    assert not torch.equal(*expected)
    assert torch.equal(torch.get_rng_state(), global_state)


@requires_gpu
@pytest.mark.parametrize("extra_layer", [None, HostCopy(), Synchronize()])
def test_a_gpu_trains_equally_with_and_without_a_graph(extra_layer):
    trainer = create_trainer("cuda", extra_layer)
    assert (trainer.eager_reason is None) == (extra_layer is None), trainer.eager_reason
    torch.testing.assert_close(
        train_and_flatten(trainer), train_and_flatten(create_trainer("cuda")), atol=0.05, rtol=0.05
    )
