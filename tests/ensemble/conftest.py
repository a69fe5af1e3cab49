import json
import os
from functools import cache

import numpy as np
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when onnxruntime is imported.


@pytest.fixture(scope="session")
def write_run_record():
    """Return a function that writes a valid run.json into a directory, with `fields` overridden."""

    def write(directory, **fields):
        defaults = {
            "format": 1,
            "classes": ["c0", "c1"],
            "folds": [0, 1],
            "fingerprint": "0123",
            "encoding": {"channels": 3, "bits": 8, "kind": "image"},
            "layout": {},
            "selection": {},
            "steered": [],
            "settings": {},
            "versions": {},
        }
        (directory / "run.json").write_text(json.dumps(defaults | fields))

    return write


@pytest.fixture(scope="session")
def write_run():
    """Return a function that trains a small backbone without Ray and writes a run.

    Its ensemble has every head of the `selected` candidates, and none of the `unselected` ones.
    """
    # Imported here so that the tests of selection do not wait for PyTorch.
    import timm
    import torch

    from ensemble.artifacts.schema import Ensemble, Estimate, Member, write_ensemble
    from search.config.settings import Settings
    from search.storage.backend import Store
    from search.storage.run_data import RunData
    from search.storage.run_directory import RunDirectory
    from tasks.backbones.pretrained import convert_to_half
    from tasks.colorizations.builtin import colorize_dataset
    from tasks.data.dataset import load_dataset
    from tasks.discovery.scan import Manifest, list_samples
    from tasks.recipe import Candidate, Recipe
    from tasks.training.runner import TrialRunner
    from tests.trials import run_trials

    @cache
    def get_initial_weights(backbone):
        torch.manual_seed(0)
        return convert_to_half(timm.create_model(backbone, zero_init_last=False).state_dict())

    def create_candidate(colorization="rgb", seed=0, **recipe):
        recipe = Recipe(**{"size": 16, "epochs": 2, "batch": 8, "turns": 1, "drop_stages": 3} | recipe)
        return Candidate(colorization=colorization, backbone="test_resnet", recipe=recipe, seed=seed)

    def write(path, data, selected, unselected=(), folds=(0, 1), **settings):
        selected, unselected = (
            [create_candidate(**options) for options in group] for group in (selected, unselected)
        )
        settings = Settings(**settings)
        shapes = {candidate.recipe.shape for candidate in selected + unselected}
        manifest = data if isinstance(data, Manifest) else list_samples(data, settings.layout)
        dataset = load_dataset(manifest, shapes)
        run_directory = RunDirectory(
            Store(path, path), RunData(dataset, np.arange(len(dataset.ids)) % 2), settings
        )
        run_directory.initialize_files()
        run_directory.update_record(folds=folds)
        runner = TrialRunner(torch.device("cpu"))
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        for candidate in selected + unselected:
            channels = colorize_dataset(
                candidate.colorization, dataset.stacks[candidate.recipe.shape], dataset.encoding
            )
            for trial in run_trials(
                runner,
                candidate,
                folds,
                run_directory.split,
                channels,
                get_initial_weights(candidate.backbone),
            ):
                run_directory.write_trial(candidate, trial, get_initial_weights(candidate.backbone))
        torch.set_num_threads(thread_count)

        names = [name for candidate in selected for name in candidate.members.values()]
        ranks = np.arange(1, len(names) + 1)
        members = [
            Member(name=name, weight=rank / ranks.sum(), temperature=0.3 + 0.05 * rank)
            for name, rank in zip(names, ranks, strict=True)
        ]
        ensemble = Ensemble(
            classes=run_directory.class_names,
            metric="f1_macro",
            method="diverse",
            members=members,
            calibration=1.5,
            selection_score=1,
            estimate=Estimate(score=1, low=1, high=1),
            mean_q=None,
            baselines={},
        )
        write_ensemble(path / "ensemble.json", ensemble)
        return path

    return write


@pytest.fixture(scope="session")
def image_directories(write_stripes, tmp_path_factory):
    """Return directories of training and new images. One class name is a spreadsheet formula."""
    root = tmp_path_factory.mktemp("images")
    classes = ("<script>", "=1+1")
    return write_stripes(root / "train", 24, classes), write_stripes(root / "new", 12, classes, seed=1)


@pytest.fixture(scope="session")
def image_run(write_run, image_directories, tmp_path_factory):
    """Return a run that all tests share. Copy it before modifying it."""
    tuned = {"turns": 2, "heads": ("linear", "ridge")}
    frozen = {"frozen": True, "heads": ("ridge",)}
    run_directory = tmp_path_factory.mktemp("image_run")
    selected = [tuned, frozen | {"size": 20}, frozen]
    return write_run(
        run_directory, image_directories[0], selected, [{"seed": 7}], test_images=image_directories[1]
    )


@pytest.fixture(scope="session")
def make_shell_stacks():
    """Return a function that makes (count, 6, 16, 16) stacks in 0..1 and their labels.

    The ring of lights starts at a random position.
    """

    def make_stacks(count, seed):
        rng = np.random.default_rng(seed)
        labels = np.arange(count) % 3
        y, x = np.mgrid[-1:1:16j, -1:1:16j]
        angles = (np.arange(6) + rng.integers(6, size=(count, 1)))[..., None, None] * np.pi / 3
        inside = x**2 + (y * (1 + labels[:, None, None, None])) ** 2 < 0.8
        shading = (1 + x * np.cos(angles) + y * np.sin(angles)) * inside
        return 0.4 * shading + 0.2 * rng.random(shading.shape) * (x > -0.9), labels

    return make_stacks


@pytest.fixture(scope="session")
def uint16_run(write_run, make_shell_stacks, tmp_path_factory):
    """Return a run trained on 16-bit channels, each with a different offset."""
    from tasks.discovery.arrays import list_given_samples

    stacks, labels = make_shell_stacks(36, 0)
    stacks = (4000 * stacks + 100 * np.arange(6)[:, None, None]).astype(np.uint16)
    selected = [{"colorization": "channels", "frozen": True, "heads": ("ridge",), "fit": "squash"}]
    return write_run(
        tmp_path_factory.mktemp("uint16_run"), list_given_samples(stacks, labels), selected, folds=(0,)
    )
