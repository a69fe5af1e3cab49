"""A run with a sheet, units and a threshold, checked from results.csv alone."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import metrics

import ensemble
from ensemble.artifacts.schema import read_ensemble
from ensemble.export import export_bundle
from ensemble.pool.readers import read_pool
from ensemble.report.results import read_results
from ensemble.report.sections import build_curves_section
from ensemble.selection.comparison import compare_runs

SETTINGS = """
backbones = ["statistics"]
folds = 2
recipe = { size = 16, frozen = true, turns = 1, heads = ["ridge"] }
"""
TARGET = "--positive", "ill", "--sensitivity", "0.9"


def write_sheet(directory, name, slides):
    """Write a sheet in which a patient has two slides of three images. The first image varies by slide."""
    rows = []
    for slide in slides:
        rng = np.random.default_rng(slide)
        label = ["well", "ill"][slide // 2 % 2]
        brightness = rng.normal(60 + 12 * (label == "ill"), 8)
        for index in range(3):
            path = f"{name}{len(rows)}.png"
            pixels = rng.uniform(0, 100, (16, 16, 3)) + brightness + rng.normal(0, 6)
            Image.fromarray(pixels.astype(np.uint8)).save(directory / path)
            rows.append([path, label, f"p{slide // 2}", f"s{slide}", "=1+1", f"@{index}", "secret-site"])
    table = pd.DataFrame(rows, columns=["path", "label", "patient", "section", "=note", "excluded", "p_site"])
    table.to_csv(directory / f"{name}.csv", index=False)
    return table


def run_search(command, root, *options):
    arguments = "--out", root / "run", "--config", root / "settings.toml", "--test", root / "data/test.csv"
    return command("search.run", root / "data/train.csv", *arguments, "--unit", "section", *options)


@pytest.fixture(scope="module", autouse=True)
def _reduce_statistics():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tasks.models.statistics._CROP_DIVISORS", (1,))
        patch.setattr("tasks.models.statistics._TEXTURE_STEPS", (1,))
        yield


@pytest.fixture(scope="module")
def finished(command, tmp_path_factory):
    """Return the root directory and the summary. The first test slide belongs to a training patient."""
    root = tmp_path_factory.mktemp("clinical")
    (root / "data").mkdir()
    write_sheet(root / "data", "train", range(47))
    write_sheet(root / "data", "test", range(47, 72))
    (root / "settings.toml").write_text(SETTINGS)
    result = run_search(command, root, *TARGET)
    assert result.returncode == 0, result.stderr
    return root, result.stdout


@pytest.fixture
def root(finished, tmp_path, monkeypatch):
    monkeypatch.setattr("ensemble.report.canvas.Figure.savefig", lambda _, file, **__: file.write("<svg/>"))
    return shutil.copytree(finished[0], tmp_path / "copy")


def read_table(root):
    return pd.read_csv(root / "run/results.csv")


def test_the_test_figures_and_curves_follow_from_results_csv(finished):
    root, summary = finished
    units = read_table(root).query("split == 'test' and excluded != excluded").drop_duplicates("unit")
    is_ill = units.label == "ill"
    specificity, sensitivity = metrics.recall_score(is_ill, units.prediction == "ill", average=None)
    auc = metrics.roc_auc_score(is_ill, units.p_ill)
    first_screen = summary[summary.index("Macro F1") :].partition("\n\n")[0]
    assert len(first_screen.splitlines()) <= 10
    for text in (
        f"on 24 test units: {metrics.f1_score(units.label, units.prediction, average='macro'):.3f}",
        f"accuracy {metrics.accuracy_score(units.label, units.prediction):.3f}",
        f"test data: sensitivity {sensitivity:.3f}",
        f"specificity {specificity:.3f}",
        f"ROC AUC on the test data: {auc:.3f}",
    ):
        assert text in first_screen
    results = read_results(root / "run", read_pool(root / "run"), read_ensemble(root / "run/ensemble.json"))
    _, scores = build_curves_section(results["test"], "ill")["rows"][0]
    false_positive_rate, recall, _ = metrics.roc_curve(is_ill, units.p_ill)
    points = {
        *zip(scores.curve.false_positive_rate.round(9), scores.curve.recall.round(9), strict=True),
        (0, 0),
    }
    assert set(zip(false_positive_rate.round(9), recall.round(9), strict=True)) <= points
    expected_precision = metrics.average_precision_score(is_ill, units.p_ill)
    assert scores.average_precision.score == pytest.approx(expected_precision)
    page = (root / "run/report.html").read_text()
    assert f"<td>{expected_precision:.3f} <span" in page
    assert re.search(f"<td>Test</td><td>{sensitivity:.3f} .*?<td>{specificity:.3f} ", page)


def test_results_csv_has_every_sample_and_column_as_text(finished):
    table = read_table(finished[0])
    assert ",".join(table.columns) == (
        "sample,split,label,prediction,p_ill,p_well,group,fold,excluded,unit,"
        "patient,section,'=note,sheet_excluded,sheet_p_site"
    )
    assert table.split.value_counts().to_dict() == {"train": 141, "test": 75}
    assert table.excluded.dropna().tolist() == ["training group p23"] * 3
    assert set(table["'=note"]) | set(table.sheet_excluded) == {"'=1+1", "'@0", "'@1", "'@2"}
    assert (table.group == table.patient).all()
    assert table.groupby("patient").fold.nunique().max() == table.groupby("unit").p_ill.nunique().max() == 1
    threshold = read_ensemble(finished[0] / "run/ensemble.json").threshold
    assert ((table.prediction == "ill") == (table.p_ill >= threshold - 1e-12)).all()
    assert 0.9 <= table.query("split == 'train' and label == 'ill'").eval("prediction == 'ill'").mean() < 0.95


def test_predict_and_python_use_the_units_and_the_threshold(command, root):
    expected = read_table(root).query("split == 'test'")
    assert ((expected.p_ill >= 0.5) != (expected.prediction == "ill")).any()
    export_bundle(root / "run", root / "bundle")
    assert not any(b"secret-site" in path.read_bytes() for path in (root / "bundle").rglob("*.*"))
    for _ in range(2):  # The second time replaces the file.
        result = command("ensemble.predict", root / "bundle", root / "data/test.csv", "--out", root / "p.csv")
        assert result.returncode == 0, result.stderr
    predicted = pd.read_csv(root / "p.csv")[["sample", "prediction"]]
    assert predicted.values.tolist() == expected[["unit", "prediction"]].drop_duplicates().values.tolist()

    images = np.array([Image.open(root / "data" / name) for name in expected["sample"]])
    classifier = ensemble.load(root / "bundle", gpu=False)
    assert classifier.predict(images, units=expected.unit).tolist() == expected.prediction.tolist()
    result = command("ensemble.predict", root / "bundle", root / "data/test0.png", "--out", root / "p.csv")
    assert "set for whole units" in result.stdout


def test_select_keeps_results_csv_current_but_never_replaces_an_edited_one(command, root):
    assert compare_runs(root / "run", root / "run").sample_count == 47
    result = command("ensemble.select", root / "run", "--unit", "none", "--specificity", "0.8")
    table = read_table(root)
    assert "unit" not in table
    assert (
        0.8 <= table.query("split == 'train' and label == 'well'").eval("prediction == 'well'").mean() < 0.83
    )
    test = table.query("split == 'test' and excluded != excluded")
    assert (
        f"72 test samples: {metrics.f1_score(test.label, test.prediction, average='macro'):.3f}"
        in result.stdout
    )

    edited = (root / "run/results.csv").read_text().replace("secret-site", "other-site", 1)
    (root / "run/results.csv").write_text(edited)
    result = command("ensemble.select", root / "run")
    assert (result.returncode, (root / "run/results.csv").read_text()) == (0, edited)
    assert "There is no results.csv for this ensemble" in result.stdout


def test_an_update_keeps_results_csv_current(command, root):
    write_sheet(root / "data", "train", range(46))
    assert run_search(command, root, *TARGET).returncode == 0
    table = read_table(root)
    # The frozen member is fitted again without the patient of the first test slide, so that slide is scored.
    assert (len(table), table.excluded.count()) == (138 + 75, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--unit", "p_site"], "needs one label for each unit, but 1 have several: secret-site"),
        (["--unit", "absent"], "--unit 'absent' is no"),
        (["--sensitivity", "0.9"], "needs --positive with one of the classes ill, well"),
        (["--positive", "ill", "--specificity", "95"], "--specificity is 95"),
        ([*TARGET, "--specificity", "0.9"], "Give one of them"),
        (["--order", "ill,sick"], "expected each class once"),
    ],
)
def test_bad_options_stop_before_training(command, root, options, message):
    shutil.rmtree(root / "run")
    result = run_search(command, root, *options)
    assert (result.returncode, (root / "run").exists()) == (2, False)
    assert message in result.stderr


def test_predict_counts_the_units_with_mixed_labels(command, root):
    arguments = root / "data/test.csv", "--out", root / "new.csv", "--unit", "p_site"
    assert "missing or mixed: 1 unit" in command("ensemble.predict", root / "run", *arguments).stdout


def test_editing_the_unit_column_selects_again(command, root):
    path = root / "data/train.csv"
    table = pd.read_csv(path)
    table.assign(section=table.patient).to_csv(path, index=False)
    assert run_search(command, root, *TARGET).returncode == 0
    confusion = read_ensemble(root / "run/ensemble.json").validation.confusion
    assert sum(count for *_, count in confusion) == table.patient.nunique()


def test_a_dropped_threshold_is_reported_by_run_and_by_compare(command, finished, root):
    assert "drops the threshold for ill" in run_search(command, root).stderr
    assert "differ in --sensitivity" in command("ensemble.compare", finished[0] / "run", root / "run").stdout
    assert "drops --unit 'section'" in command("ensemble.select", root / "run", "--unit", "none").stderr
    assert "select --unit" in command("ensemble.compare", finished[0] / "run", root / "run").stderr
