import json
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import softmax

import ensemble
from tasks.colorizations import builtin as colorizations
from tasks.data.resize import resize_stack
from tasks.heads import compute_head_logits
from tasks.models.checkpoint import (
    get_frozen_weights_path,
    get_trial_weights_path,
    read_candidate,
    read_checkpoint,
)
from tasks.models.network import Network


@pytest.fixture(scope="module")
def images(image_directories):
    return np.array([Image.open(file) for file in sorted(image_directories[1].glob("*/*"))])


@pytest.fixture(scope="module")
def classifier(image_run):
    return ensemble.load(str(image_run), gpu=False)


def compute_reference_logits(run, member, fold, images):
    """Return reference logits, from a network built as in training."""
    name, _, head = member.rpartition("-")
    file = get_trial_weights_path(run, name, fold)
    candidate = read_candidate(file)
    arrays = {key: torch.tensor(array) for key, array in read_checkpoint(file).items()}
    frozen = candidate.recipe.frozen
    network = Network(
        candidate, 3, 2, read_checkpoint(get_frozen_weights_path(run, candidate)) if frozen else None
    ).eval()
    network.load_state_dict(
        {key: array for key, array in arrays.items() if "/" not in key}, strict=not frozen
    )
    head_parameters = {
        key.partition("/")[2]: array for key, array in arrays.items() if key.startswith(f"{head}/")
    }
    channels = np.array([resize_stack(image.transpose(2, 0, 1), candidate.recipe.shape) for image in images])
    features = network.eval().compute_tta_features(torch.tensor(channels)).detach()
    return compute_head_logits(head, network, {head: head_parameters}, features).numpy()


def test_probabilities_are_the_calibrated_weighted_mean_of_all_fold_models(classifier, image_run, images):
    scores = sum(
        member["weight"]
        * softmax(compute_reference_logits(image_run, member["name"], fold, images) / temperature, 1)
        for member in json.loads((image_run / "ensemble.json").read_text())["members"]
        for temperature in [member["temperature"]]
        for fold in (0, 1)
    )
    expected = scores**1.5 / (scores**1.5).sum(1, keepdims=True)
    assert classifier.predict_proba(images) == pytest.approx(expected, abs=1e-5)
    assert list(classifier.classes_) == ["<script>", "=1+1"]
    assert list(classifier.predict(images)) == [["<script>", "=1+1"][index] for index in expected.argmax(1)]


def test_arrays_keep_their_order_and_match_their_files(classifier, image_directories, images):
    from_files = classifier.classify(image_directories[1])
    order = np.random.default_rng(0).permutation(len(images))
    arrays = [np.asarray(Image.open(image_directories[1] / from_files.ids[row])) for row in order]
    from_arrays = classifier.classify(arrays)
    assert from_arrays.probabilities == pytest.approx(from_files.probabilities[order], abs=1e-5)
    assert (from_arrays.ids[:2], from_arrays.notes) == (["0", "1"], [])


def test_chunking_preserves_probabilities_and_loads_models_once(classifier, image_run, images):
    expected = classifier.predict_proba(images)
    with (
        patch("ensemble.inference.classifier.CHUNK_VALUE_COUNT", 21_000),  # Ten samples, so three chunks.
        patch("tasks.inference.fold_models.Network", wraps=Network) as network_mock,
        patch(
            "ensemble.inference.classifier.colorize_dataset", wraps=colorizations.colorize_dataset
        ) as colorize_mock,
    ):
        assert ensemble.load(image_run, gpu=False).predict_proba(images) == pytest.approx(expected, abs=1e-5)
    assert network_mock.call_count == 3  # One per candidate.
    assert colorize_mock.call_count == 3 * 2  # Three chunks and two sizes.


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones((16, 16, 3), np.uint16), "Sample 0 has one picture of 16 bits; the run was trained on"),
        (np.ones((5, 16, 16), np.uint8), "Sample 0 has 5 frames of 8 bits; the run was trained on"),
    ],
)
def test_another_depth_or_other_channels_are_refused(classifier, array, message):
    with pytest.raises(ensemble.InputError, match=message):
        classifier.predict([array])


def test_predict_warns_of_samples_outside_the_range(uint16_run, make_shell_stacks):
    with pytest.warns(UserWarning, match="2 samples far outside"):
        ensemble.load(uint16_run).predict((30_000 * make_shell_stacks(2, 1)[0]).astype(np.uint16))


def test_the_package_and_its_commands_import_no_heavy_library():
    code = "import sys, ensemble, ensemble.predict, ensemble.export; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy", "ray", "pyarrow"} & set(modules)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_and_cpu_predictions_agree(classifier, image_run, images):
    on_gpu = ensemble.load(image_run).predict_proba(images)
    assert on_gpu == pytest.approx(classifier.predict_proba(images), abs=1e-4)
