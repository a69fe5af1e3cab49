import json
import logging
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import ensemble
from ensemble.artifacts.schema import read_ensemble, write_ensemble
from ensemble.export import export_bundle
from tasks.colorizations.builtin import COLORIZATIONS, RGB_COLORIZATIONS
from tasks.data.resize import Shape, resize_stack
from tasks.discovery.arrays import list_given_samples
from tasks.discovery.layout import Layout
from tasks.heads import list_head_names

# Otherwise pytest gives this logger a handler, and PyTorch then writes out every traced graph.
logging.getLogger("torch.__trace").propagate = True


def run_onnx_model(bundle, stacks, output="probabilities"):
    """Run model.onnx, with preprocessing derived only from its metadata."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(bundle / "model.onnx", options)
    inputs = json.loads(session.get_modelmeta().custom_metadata_map["inputs"])
    feed = {
        name: np.array([resize_stack(stack, Shape(**shape)) for stack in stacks], np.float32)
        for name, shape in inputs.items()
    }
    return session.run([output], feed)[0]


@pytest.fixture(scope="module")
def bundle(command, image_run, tmp_path_factory):
    out = tmp_path_factory.mktemp("onnx") / "bundle"
    run = shutil.copytree(image_run, out.with_name("run"))
    changes = {"unit": "patient", "positive": "=1+1", "threshold": 0.01}
    write_ensemble(run / "ensemble.json", read_ensemble(run / "ensemble.json").model_copy(update=changes))
    result = command("ensemble.export", run, "--out", out, "--onnx")
    assert result.returncode == 0, result.stderr
    return out


@pytest.mark.parametrize("batch", [1, 2, 7])
def test_members_of_two_sizes_agree_with_predict_for_any_batch(bundle, batch):
    images = np.random.default_rng(batch).integers(0, 200, (batch, 30, 21, 3), np.uint8)
    expected = ensemble.load(bundle, gpu=False).predict_proba(images)
    assert run_onnx_model(bundle, images.transpose(0, 3, 1, 2)) == pytest.approx(expected, abs=1e-4)


def test_a_batch_is_pooled_as_one_unit_and_classified_by_the_threshold(bundle, image_directories):
    images = np.array([Image.open(path) for path in sorted(image_directories[1].glob("<script>/*"))[:3]])
    expected = ensemble.load(bundle, gpu=False).classify(images, units=[0] * 3).merge_units()
    assert expected.predicted != expected.probabilities.argmax()
    for name, values in ("unit_probabilities", expected.probabilities), ("prediction", expected.predicted):
        assert run_onnx_model(bundle, images.transpose(0, 3, 1, 2), name) == pytest.approx(values, abs=1e-4)


def test_the_model_has_standard_operators_metadata_and_no_local_paths(bundle):
    onnx.checker.check_model(bundle / "model.onnx", full_check=True)
    model = onnx.load(bundle / "model.onnx")
    assert {node.domain for node in model.graph.node} == {""}
    assert [value.name for value in model.graph.input] == ["stacks_16_pad", "stacks_20_pad"]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(metadata["classes"]) == ["<script>", "=1+1"]
    content = (bundle / "model.onnx").read_bytes()
    for path in sys.prefix, ensemble.__path__[0], str(bundle.parent):
        assert path.encode() not in content


def test_a_frozen_backbone_is_stored_once(bundle):
    stems = [
        value for value in onnx.load(bundle / "model.onnx").graph.initializer if value.dims[1:] == [3, 3, 3]
    ]
    assert len(stems) == 3  # Two tuned folds, and one for both frozen members.


def test_every_colorization_head_and_orientation_agrees_with_predict(write_run, make_shell_stacks, tmp_path):
    stacks, labels = make_shell_stacks(47, 0)
    stacks = (255 * stacks).clip(0, 255).astype(np.uint8)
    stacks[-1] = 0
    heads = list_head_names()
    overrides = {
        "percentile": {
            "frozen": False,
            "neck": 8,
            "heads": [head for head in heads if head != "kernel_outlier"],
            "turns": 2,
        },
        "gaussian": {"pooling": "depths", "drop_stages": 0, "heads": ("kernel_outlier",)},  # A 1 × 1 map.
        "means": {"pooling": "depths", "resolution": 20, "refit": True, "heads": heads[-5:], "mirror": True},
        "normals": {"turns": 4, "mirror": True, "zoom": 1.2},
        "bands_2": {"orientation": 1},
        "local_contrast": {"orientation": 7, "zoom": 2.5},
        "triples": {"frozen": False, "heads": ("linear",), "turns": 2, "pose_aware": False},
        "luma": {"turns": 4, "test_poses": False},
    }
    selected = [
        {"colorization": name, "frozen": True, "heads": ("ridge",)} | overrides.get(name, {})
        for name in (*COLORIZATIONS, "bands_2")
        if name not in RGB_COLORIZATIONS
    ]
    manifest = list_given_samples(stacks[:36], labels[:36], layout=Layout(frames="lights"))
    run = write_run(tmp_path / "run", manifest, selected, folds=(0,))
    export_bundle(run, tmp_path / "bundle", onnx=True)
    expected = ensemble.load(run, gpu=False).predict_proba(stacks[36:])
    assert np.ptp(expected[:, 0]) > 0.3
    # Tighter than the documented tolerance, since each member has a small weight.
    assert run_onnx_model(tmp_path / "bundle", stacks[36:]) == pytest.approx(expected, abs=1e-4)


def test_stain_separation_agrees_with_predict(write_run, image_directories, tmp_path):
    selected = [{"colorization": "stain_separation", "frozen": True, "heads": ("ridge",), "zoom": 1.5}]
    run = write_run(tmp_path / "run", image_directories[0], selected, folds=(0,))
    export_bundle(run, tmp_path / "bundle", onnx=True)
    images = np.random.default_rng(0).integers(0, 200, (5, 16, 16, 3), np.uint8)
    expected = ensemble.load(run, gpu=False).predict_proba(images)
    assert run_onnx_model(tmp_path / "bundle", images.transpose(0, 3, 1, 2)) == pytest.approx(
        expected, abs=1e-4
    )


def test_16_bit_data_agrees_and_large_weights_are_stored_externally(
    uint16_run, make_shell_stacks, tmp_path, monkeypatch
):
    monkeypatch.setattr("ensemble.onnx.exporter.MAX_INLINE_BYTES", 0)
    export_bundle(uint16_run, tmp_path / "bundle", onnx=True)
    moved = (tmp_path / "bundle").rename(tmp_path / "moved")
    assert (moved / "model.onnx.data").stat().st_size
    stacks = (4800 * make_shell_stacks(9, 1)[0]).astype(np.uint16)
    expected = ensemble.load(uint16_run, gpu=False).predict_proba(stacks)
    assert run_onnx_model(moved, stacks) == pytest.approx(expected, abs=1e-5)


def test_the_example_in_the_docs_resizes_as_predict_does(bundle, tmp_path):
    page = (Path(__file__).parents[3] / "docs/prediction.md").read_text()
    code = page.split("```python")[1].partition("```")[0]
    file = tmp_path / "cell.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 200, (37, 22, 3), np.uint8)).save(file)
    exec(code.replace("BUNDLE", str(bundle)).replace("cell.png", str(file)), names := {})
    expected = ensemble.load(bundle, gpu=False).predict_proba(file)
    assert names["probabilities"] == pytest.approx(expected, abs=1e-4)
