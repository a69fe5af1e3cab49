import numpy as np
import onnxruntime
import pytest
import tifffile

import ensemble

SETTINGS = """
backbones = ["statistics"]
frames = "channels"
folds = 2
method = "average_all"
recipe = { size = 16, frozen = true, refit = true, turns = 1, heads = ["kernel_rank", "extra_trees"] }
"""


def write_spectra(directory, count, seed):
    """Write 5-band stacks whose class is the brighter of two bands at the centre, and return them."""
    stacks = np.random.default_rng(seed).integers(1000, 2000, (count, 5, 16, 16), np.uint16)
    for index, stack in enumerate(stacks):
        stack[index % 2, 6:10, 6:10] += 1500
        (directory / f"band{index % 2}").mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(directory / f"band{index % 2}" / f"{index}.tif", stack, photometric="minisblack")
    return stacks


def test_band_statistics_go_from_run_to_predict_explain_and_onnx(command, tmp_path, monkeypatch):
    monkeypatch.setattr("tasks.heads.trees.TREE_COUNT", 10)
    # One crop and one step have every kind of operation, and take a fraction of the time to trace.
    monkeypatch.setattr("tasks.models.statistics._CROP_DIVISORS", (4,))
    monkeypatch.setattr("tasks.models.statistics._TEXTURE_STEPS", (1,))
    write_spectra(tmp_path / "data", 24, seed=0)
    stacks = write_spectra(tmp_path / "new", 4, seed=1)
    (tmp_path / "settings.toml").write_text(SETTINGS)
    run = tmp_path / "run"
    bundle = tmp_path / "bundle"
    for arguments in [
        ("search.run", tmp_path / "data", "--out", run, "--config", tmp_path / "settings.toml"),
        ("ensemble.explain", run, tmp_path / "new", "--out", tmp_path / "explanations"),
        ("ensemble.export", run, "--out", bundle, "--onnx"),
    ]:
        result = command(*arguments)
        assert result.returncode == 0, result.stderr
    assert (tmp_path / "explanations" / "neighbors.csv").exists()

    probabilities = ensemble.load(bundle, gpu=False).predict_proba(stacks)
    assert probabilities.argmax(1).tolist() == [0, 1, 0, 1]
    session = onnxruntime.InferenceSession(bundle / "model.onnx")
    (exported,) = session.run(None, {"stacks_16_pad": stacks.astype(np.float32)})
    assert exported == pytest.approx(probabilities, abs=1e-3)
