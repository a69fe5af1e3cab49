import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ensemble import load
from ensemble.artifacts.holdout_samples import HoldoutSample, write_test_samples
from ensemble.artifacts.schema import read_ensemble, write_ensemble
from tasks.data.dataset import load_dataset
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples

FROZEN = {"frozen": True, "heads": ("ridge",), "colorization": "luma"}


@pytest.fixture(scope="module")
def tested_run(write_run, image_directories, tmp_path_factory):
    """Return a run with test results, in which the first three test samples are excluded."""
    run = write_run(tmp_path_factory.mktemp("tested"), image_directories[0], [FROZEN, FROZEN | {"size": 20}])
    classifier = load(run)
    test = load_dataset(list_samples(image_directories[1], Layout()), [], classifier.record.encoding)
    predictions = classifier.classify_dataset(test, use_feature_store=True)
    samples = [
        HoldoutSample(name, label, None, digest, "copy" if row < 3 else "")
        for row, (name, label, digest) in enumerate(zip(test.ids, test.labels, test.digests, strict=True))
    ]
    write_test_samples(run, samples)
    results = {"test": classifier.score_predictions(predictions), "test_copies": 3}
    write_ensemble(run / "ensemble.json", classifier.ensemble.model_copy(update=results))
    return run


@pytest.fixture
def run(tested_run, tmp_path, monkeypatch):
    monkeypatch.setattr("ensemble.report.page.write_report", lambda *_: None)
    return shutil.copytree(tested_run, tmp_path / "run")


def test_another_metric_is_scored_from_the_stored_features(command, run, image_directories):
    result = command("ensemble.select", run, "--metric", "roc_auc")
    expected = load(run).classify(image_directories[1])
    is_second = np.equal(expected.labels, expected.classes[1])
    expected_score = roc_auc_score(is_second[3:], expected.probabilities[3:, 1])
    ensemble = read_ensemble(run / "ensemble.json")
    assert (ensemble.test.score, ensemble.test_copies) == (pytest.approx(expected_score), 3)
    assert f"ROC AUC on 21 test samples: {expected_score:.3f}" in result.stdout
    assert "--test" not in result.stderr
    table = pd.read_csv(run / "test.csv")
    np.testing.assert_allclose(table.filter(regex="^p_"), expected.probabilities, atol=1e-4)
    assert table["excluded"].count() == 3

    (run / "test.csv").write_text("my notes")
    assert command("ensemble.select", run, "--metric", "accuracy").returncode == 0
    assert read_ensemble(run / "ensemble.json").test.samples == 21
    assert (run / "test.csv").read_text() == "my notes"


def test_without_stored_features_the_selection_succeeds_and_names_the_remedy(command, run):
    shutil.rmtree(run / "features")
    result = command("ensemble.select", run, "--metric", "roc_auc")
    assert (result.returncode, read_ensemble(run / "ensemble.json").test) == (0, None)
    assert "--test" in result.stderr
