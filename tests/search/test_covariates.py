"""A run on a sheet: covariate members through prediction, bundles and updates, and a planted confounder."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ensemble
from ensemble.export import export_bundle
from ensemble.pool.readers import read_pool
from search import InputError

SETTINGS = """
backbones = ["statistics"]
folds = 2
[recipe]
size = 16
turns = 1
frozen = true
heads = ["kernel_rbf"]
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """`age` gives the label. The images show only `site`, which agrees with the label for 80%."""
    directory = tmp_path_factory.mktemp("sheet")
    rng = np.random.default_rng(0)
    rows = []
    for index in range(150):
        label = index % 2
        site = label ^ (index % 10 < 2)
        Image.fromarray(rng.integers(99 + 99 * site, size=(16, 16), dtype=np.uint8)).save(
            directory / f"{index}.png"
        )
        age = 30 + 30 * label + 20 * rng.random()
        smoke = rng.choice(["yes", "no"]) if label or index % 6 == 0 else ""
        rows.append((f"{index}.png", "ab"[label], age, smoke, ["<north>", "south"][site]))
    table = pd.DataFrame(rows, columns=["file", "label", "age", "smoke", "site"])
    table[:120].to_csv(directory / "train.csv", index=False)
    table[120:].to_csv(directory / "test.csv", index=False)
    table[120:].drop(columns="age").to_csv(directory / "no_age.csv", index=False)
    (directory / "settings.toml").write_text(SETTINGS)
    return directory


@pytest.fixture(scope="module")
def search(data, command):
    def run(out, *flags, sheet="train.csv", config=data / "settings.toml"):
        return command("search.run", data / sheet, "--out", out, "--config", config, *flags)

    return run


@pytest.fixture(scope="module")
def first_run(data, search, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    result = search(run, "--covariates", "age,smoke", "--test", data / "test.csv")
    assert result.returncode == 0, result.stderr
    return run, result.stdout


def test_the_summary_and_the_report_name_the_confounder_and_the_empty_cells(first_run):
    run, summary = first_run
    assert "The column site predicts the label, and the images reveal it." in summary
    assert "Empty cells predict the label in smoke (40 cells)," in summary
    results = pd.read_csv(run / "results.csv").query("split == 'test' and site == '<north>'")
    accuracy = (results.label == results.prediction).mean()
    row = (run / "report.html").read_text().partition("<bdi>&lt;north&gt;</bdi>")[2].partition("</tr>")[0]
    assert f"<td>{len(results)}</td>" in row
    assert f"<td>{accuracy:.3f} (" in row.partition(f"<td>{len(results)}</td>")[2]


def test_a_bundle_reads_the_columns_or_names_the_missing_one(first_run, data, tmp_path):
    run, _ = first_run
    export_bundle(run, tmp_path / "bundle")
    classifier = ensemble.load(tmp_path / "bundle")
    assert classifier.ensemble.test.accuracy > 0.95
    assert "site" not in (tmp_path / "bundle/run.json").read_text()
    expected = pd.read_csv(run / "test.csv", index_col="sample")
    predictions = classifier.classify(data / "test.csv")
    np.testing.assert_allclose(predictions.probabilities[:, 1], expected.p_b[predictions.ids], atol=1e-4)
    with pytest.raises(InputError, match=r"lacks the covariates age\."):
        classifier.predict(data / "no_age.csv")
    with pytest.raises(InputError, match="lacks the covariates age, smoke"):
        classifier.predict([np.zeros((16, 16), np.uint8)])
    with pytest.raises(InputError, match="reads covariates"):
        export_bundle(run, tmp_path / "onnx", onnx=True)


@pytest.mark.parametrize(("names", "test"), [("label", "test.csv"), ("age", "no_age.csv")])
def test_the_label_and_a_column_missing_from_the_test_data_are_refused_before_training(
    search, data, tmp_path, names, test
):
    result = search(tmp_path, "--covariates", names, "--test", data / test)
    assert result.returncode == 2
    assert f"lacks the covariates {names}." in result.stderr
    assert not (tmp_path / "logits").exists()


def test_members_follow_an_update_and_go_with_the_option(first_run, search, data, tmp_path):
    run = shutil.copytree(first_run[0], tmp_path / "run")
    table = pd.read_csv(data / "train.csv")[2:]
    table.assign(age=np.random.default_rng(0).permutation(table.age)).to_csv(data / "edited.csv", index=False)
    assert search(run, "--covariates", "age", sheet="edited.csv").returncode == 0
    pool = read_pool(run)
    [alone] = [name for name in pool.members if name.endswith("kernel_covariates")]
    assert (pool.predict_classes([alone]) == pool.labels).mean() < 0.65
    table[1:].drop(columns="age").to_csv(data / "edited.csv", index=False)
    result = search(run, sheet="edited.csv")
    assert result.returncode == 0, result.stderr
    assert [name.rpartition("-")[2] for name in read_pool(run).members] == ["kernel_rbf"]
    assert len({path.name.split("-s0")[0] for path in run.glob("weights/*-s0-*")}) == 1
    assert len(ensemble.load(run).predict(data / "no_age.csv")) == 30


def test_the_settings_file_reproduces_covariate_members(first_run, search, data, tmp_path):
    run, _ = first_run
    assert "selected in another run" in search(tmp_path, config=run / "reproduce.toml").stdout
    expected, actual = (ensemble.load(path).predict_proba(data / "test.csv") for path in (run, tmp_path))
    np.testing.assert_array_equal(actual, expected)
