"""These tests run on the GPU, with CUDA graphs, if one is available."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import safetensors.numpy
import torch

from tasks.backbones.pretrained import download_weights
from tasks.colorizations.builtin import COLORIZATIONS, RGB_COLORIZATIONS, colorize_dataset
from tasks.formats.encoding import Encoding
from tasks.heads import KERNEL_HEADS, compute_head_logits
from tasks.models.network import Network
from tasks.recipe import Candidate, Recipe
from tasks.runtime.device import get_default_device, release_gpu_memory
from tasks.training.runner import TrialRunner, compute_class_weights
from tasks.training.trial import Split
from tests.trials import run_trials

load_pretrained = cache(download_weights)
SMALL_RECIPE = {"size": 16, "drop_stages": 2, "epochs": 4, "batch": 16}


def create_candidate(colorization="channels", seed=0, **recipe):
    return Candidate(
        colorization=colorization, backbone="resnet18", recipe=Recipe(**SMALL_RECIPE | recipe), seed=seed
    )


def create_noise_data(frame_count, sample_count=160):
    split = Split(np.arange(sample_count) % 2, np.arange(sample_count) // 2 % 2, 2, np.arange(sample_count))
    return split, np.random.default_rng(0).integers(60, 140, (sample_count, frame_count, 16, 16), np.uint8)


def read_model_arrays(trial):
    """Return the stored arrays, except the embeddings of the held-out samples, which no prediction uses."""
    arrays = safetensors.numpy.load(trial.weights)
    return {name: array for name, array in arrays.items() if not name.startswith("reference/")}


def run_first_fold(candidate, split, channels, runner=None):
    return run_trials(
        (runner or TrialRunner(get_default_device())),
        candidate,
        [0],
        split,
        channels,
        load_pretrained("resnet18"),
    )[0]


def compute_accuracy(trial, split, head="linear"):
    return (trial.logits[head].argmax(1) == split.labels[split.folds == 0]).mean()


@pytest.mark.parametrize("channel_count", [2, 5, 13])
def test_channels_learns_a_signal_in_only_the_last_channel(channel_count):
    split, channels = create_noise_data(channel_count)
    channels[split.labels == 1, -1, 4:12, 4:12] += 80
    assert compute_accuracy(run_first_fold(create_candidate(epochs=8), split, channels), split) > 0.95


def create_stacks_with_leaky_first_light():
    """Return stacks of a disk under a ring of 8 lights. The label decides the side of the first light."""
    split, stacks = create_noise_data(8, sample_count=400)
    y, x = np.mgrid[-1:1:16j, -1:1:16j]
    angles = (np.arange(8) + 4 * split.labels[:, None])[..., None, None] * np.pi / 4
    shading = (1 + x * np.cos(angles) + y * np.sin(angles)) * (x**2 + y**2 < 0.8)
    return split, (stacks // 8 + 110 * shading).astype(np.uint8)


@pytest.mark.parametrize("name", [name for name in COLORIZATIONS if name not in RGB_COLORIZATIONS])
def test_no_colorization_learns_the_label_from_the_first_light(name):
    split, stacks = create_stacks_with_leaky_first_light()
    channels = colorize_dataset(name, stacks, Encoding(channels=8, bits=8, kind="lights"))
    trial = run_first_fold(
        create_candidate(name, epochs=1 if name == "grayset" else 3, turns=1), split, channels
    )
    assert compute_accuracy(trial, split) < 0.62


def test_the_first_light_leaks_the_label_when_frames_are_channels():
    split, stacks = create_stacks_with_leaky_first_light()
    channels = colorize_dataset("hsvpp", stacks, Encoding(channels=8, bits=8, kind="channels"))
    assert (
        compute_accuracy(run_first_fold(create_candidate("hsvpp", epochs=3, turns=1), split, channels), split)
        > 0.95
    )


@pytest.mark.parametrize(("pose_aware", "low", "high"), [(True, 0.95, 1), (False, 0, 0.7)])
def test_pose_aware_separates_classes_that_differ_only_in_orientation(pose_aware, low, high):
    split, channels = create_noise_data(3)
    ramp = np.arange(16, dtype=np.uint8) * 7
    channels += np.where(split.labels[:, None, None, None], ramp, ramp[::-1])
    trial = run_first_fold(create_candidate(epochs=20, mirror=True, pose_aware=pose_aware), split, channels)
    assert low <= compute_accuracy(trial, split) <= high


@pytest.mark.parametrize(
    "recipe",
    [
        {"heads": ("linear", "vote", "ridge")},
        {"frozen": True, "heads": ("ridge",)},
        {"frozen": True, "pooling": "depths", "heads": tuple(KERNEL_HEADS)},
    ],
)
def test_a_trial_learns_nothing_from_its_held_out_fold(recipe):
    split, channels = create_noise_data(3)
    validation_mask = split.folds == 0
    relabelled = replace(split, labels=np.where(validation_mask, 0, split.labels))
    inverted = np.where(validation_mask[:, None, None, None], 255 - channels, channels)
    if (
        "kernel_rbf" in recipe["heads"]
    ):  # The kernel heads standardize with all samples, which reads no label.
        inverted = channels
    first, second = (
        read_model_arrays(run_first_fold(create_candidate(**recipe), *data))
        for data in [(split, channels), (relabelled, inverted)]
    )
    assert_arrays_match(first, second)


def test_a_refit_uses_every_sample_and_leaves_the_out_of_fold_logits_unchanged():
    split, channels = create_noise_data(3)
    recipe = {"frozen": True, "heads": ("kernel_rbf",), "turns": 1}
    plain = run_first_fold(create_candidate(**recipe), split, channels)
    refitted = run_first_fold(create_candidate(refit=True, **recipe), split, channels)
    assert_arrays_match(refitted.logits, plain.logits)
    assert len(safetensors.numpy.load(plain.weights)["depth_features/support"]) == 80
    assert len(safetensors.numpy.load(refitted.refit_weights)["depth_features/support"]) == 160


def assert_arrays_match(first, second):
    """Assert equality on a CPU, and closeness on a GPU, whose summation order is nondeterministic."""
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(
            first[name], second[name], atol=0.05 if torch.cuda.is_available() else 0, rtol=0
        )


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_reused_trainer_keeps_no_state_from_the_previous_trial(optimizer):
    split, channels = create_noise_data(3)
    runner = TrialRunner(get_default_device())
    recipe = {"optimizer": optimizer, "neck": 8, "epochs": 2}
    previous_candidate = create_candidate(seed=1, **recipe | {"epochs": 1, "rate": 0.01, "wobble": 30})
    run_first_fold(previous_candidate, replace(split, labels=1 - split.labels), 255 - channels, runner)
    (trainer,) = runner.trainers.values()
    reused = run_first_fold(create_candidate(**recipe), split, channels, runner)
    assert list(runner.trainers.values()) == [trainer]
    assert_arrays_match(reused.logits, run_first_fold(create_candidate(**recipe), split, channels).logits)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_memory_does_not_grow_across_trials():
    runner = TrialRunner(get_default_device())
    allocated_bytes = []
    for _ in range(3):
        for recipe in {"batch": 64}, {"frozen": True, "heads": ("ridge",)}, {}:
            run_first_fold(create_candidate(**recipe), *create_noise_data(3), runner)
            assert 0 < release_gpu_memory(runner.device) < 1
        allocated_bytes.append(torch.cuda.memory_allocated())
    assert allocated_bytes[2] <= allocated_bytes[1]


def test_trial_probabilities_match_eager_float32_on_the_stored_weights():
    split, channels = create_noise_data(3)
    channels[split.labels == 1] += 4
    trial = run_first_fold(create_candidate(), split, channels)
    stored = read_model_arrays(trial)
    assert {array.dtype for array in stored.values() if array.ndim > 1} == {np.dtype(np.float16)}
    network = Network(create_candidate(), 3, 2, None).eval()
    network.load_state_dict({name: torch.tensor(array) for name, array in stored.items()})
    eager = compute_head_logits(
        "linear", network, {}, network.compute_tta_features(torch.from_numpy(channels[split.folds == 0]))
    )
    assert np.exp(trial.logits["linear"]) == pytest.approx(eager.exp().numpy(), abs=0.05)


def test_a_frozen_trial_stores_only_its_head():
    split, channels = create_noise_data(3)
    channels[split.labels == 1, :, 4:12, 4:12] += 80
    trial = run_first_fold(create_candidate(frozen=True, heads=("ridge",)), split, channels)
    assert compute_accuracy(trial, split, "ridge") > 0.95
    assert all(name.startswith("ridge/") for name in read_model_arrays(trial))


@pytest.mark.parametrize("head", ["linear", "elm"])
def test_divergence_raises_an_error(head):
    with pytest.raises(FloatingPointError, match="diverged"):
        run_first_fold(create_candidate(rate=1e30, optimizer="sgd", heads=(head,)), *create_noise_data(3))


def test_rare_classes_have_higher_weights_and_the_mean_sample_weight_is_one():
    assert compute_class_weights(torch.tensor([0] * 16 + [1] * 4), 2, 0.5).tolist() == pytest.approx(
        [5 / 6, 5 / 3]
    )


def test_recalibrated_batch_norms_hold_the_statistics_of_the_final_weights():
    split, channels = create_noise_data(3)
    runner = TrialRunner(get_default_device())
    run_first_fold(
        create_candidate(optimizer="sgd", schedule="constant", epochs=1, turns=1, settle_norms=True),
        split,
        channels,
        runner,
    )
    backbone_model = next(iter(runner.trainers.values())).network.trunk.cpu()
    feature_maps = backbone_model.model.conv1(
        (torch.from_numpy(channels[split.folds != 0]) - backbone_model.mean) / backbone_model.std
    ).detach()
    assert backbone_model.model.bn1.running_mean.numpy() == pytest.approx(
        feature_maps.mean((0, 2, 3)).numpy(), abs=0.02
    )


@pytest.mark.parametrize(
    "recipe", [{"neck": 8, "heads": ("linear", "elm")}, {"frozen": True, "heads": ("elm",)}]
)
def test_a_trial_preserves_the_global_random_state_and_thread_count(recipe):
    random_state = torch.get_rng_state()
    thread_count = torch.get_num_threads()
    run_first_fold(create_candidate(epochs=1, **recipe), *create_noise_data(3, 32))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.get_num_threads() == thread_count
