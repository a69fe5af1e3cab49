import json
import shutil
import tomllib

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from sklearn.metrics import f1_score

import ensemble
from ensemble.export import export_bundle
from search import run_search
from search.postprocessing import holdout

SETTINGS = """
backbones = ["resnet18"]
folds = 2
groups = 'P\\d+'
exclude = ["P77*"]
[recipe]
size = 16
drop_stages = 2
turns = 1
frozen = true
heads = ["ridge"]
"""
GRID = {"backbones": ["resnet18"], "folds": 2, "recipe": tomllib.loads(SETTINGS)["recipe"]}
# Of the test images, by name.
EXPECTED_REASONS = {
    "a/P50_exact.png": "copy of a/P0_0.png",
    "a/P51_cropped.png": "near copy of a/P0_1.png",
    "a/P52_turned.png": "near copy of a/P1_0.png",
    "b/P53_scratched.png": "",
    "a/P2_0.png": "training group P2",
    "b/P4_0.png": "training group P4",
    "b/P5_0.png": "training group P5",  # A near copy has joined P4 and P5 under one of the names.
    "a/P60_0.png": "",
    "b/P61_0.png": "",
    "c/P62_0.png": "",
}


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


@pytest.fixture(scope="module")
def search(command):
    def run(root, *options):
        config = root / "settings.toml"
        return command("search.run", root / "train", "--out", root / "run", "--config", config, *options)

    return run


@pytest.fixture(scope="module")
def project(search, tmp_path_factory):
    """Return a directory with the data and a run on four classes, and the run's summary."""
    root = tmp_path_factory.mktemp("holdout")
    (root / "settings.toml").write_text(SETTINGS)
    rng = np.random.default_rng(0)

    def draw_texture():
        return Image.fromarray((128 + 150 * gaussian_filter(rng.normal(size=(60, 60)), 2)).astype(np.uint8))

    train = {f"{'abcd'[n // 4]}/P{n}_{index}.png": draw_texture() for n in range(16) for index in range(2)}
    train["b/P5_1.png"] = train["b/P4_1.png"].rotate(90)
    scratched = train["a/P3_0.png"].copy()
    ImageDraw.Draw(scratched).line((20, 20, 26, 24), fill=170)
    test = {name: draw_texture() for name in EXPECTED_REASONS} | {
        "a/P50_exact.png": train["a/P0_0.png"],
        "a/P51_cropped.png": train["a/P0_1.png"].crop((3, 0, 60, 57)),
        "a/P52_turned.png": train["a/P1_0.png"].rotate(5, Image.Resampling.BILINEAR),
        "b/P53_scratched.png": scratched,
    }
    for split, images in ("train", train), ("test", test):
        for name, image in images.items():
            save_image(image, root / split / name)
    result = search(root, "--test", root / "test")
    assert result.returncode == 0, result.stderr
    return root, result.stdout


@pytest.mark.parametrize(
    ("file", "read"), [("test.csv", pd.read_csv), ("test_samples.parquet", pd.read_parquet)]
)
def test_each_excluded_sample_is_named_with_its_reason(project, file, read):
    reasons = read(project[0] / "run" / file).set_index("sample")["excluded"].fillna("")
    expected = pd.Series(EXPECTED_REASONS)
    assert reasons.str.replace("group P5", "group P4").to_dict() == expected.str.replace("P5", "P4").to_dict()


def test_the_score_is_that_of_the_other_samples_and_its_caveats_stand_beside_it(project):
    root, summary = project
    table = pd.read_csv(root / "run/test.csv")
    scored = table[table["excluded"].isna()]
    record = json.loads((root / "run/ensemble.json").read_text())
    assert (record["test"]["samples"], record["test_copies"], record["test_group_members"]) == (4, 3, 3)
    expected = f1_score(scored["sample"].str[0], scored["prediction"], average="macro")
    assert record["test"]["score"] == pytest.approx(expected)
    for text in summary, (root / "run/report.html").read_text():
        assert "3 test samples identical or nearly identical to training samples" in text
        assert "3 test samples from groups that have training samples" in text
        assert "No scored test sample has the label d, so the test score is not comparable" in text


def test_a_repeated_command_does_not_search_for_copies(project, search, monkeypatch):
    root, summary = project
    monkeypatch.delattr(holdout, "find_training_copies")
    assert search(root, "--test", root / "test").stdout == summary


def test_a_bundle_holds_no_pixels_or_sample_filters(project, tmp_path):
    export_bundle(project[0] / "run", tmp_path / "bundle")
    table = pd.read_parquet(tmp_path / "bundle/fingerprint.parquet")
    assert list(table) == ["pixels"]
    assert table["pixels"].str.fullmatch("[0-9a-f]{32}").all()
    assert "P77" in (project[0] / "run/run.json").read_text()
    assert "P77" not in (tmp_path / "bundle/run.json").read_text()


def test_missing_classes_stop_an_update_until_it_is_confirmed(project, search, tmp_path):
    root = shutil.copytree(project[0], tmp_path / "project")
    expected = ensemble.load(root / "run").predict_proba(root / "test")
    for name in "cd":
        shutil.rmtree(root / "train" / name)
    result = search(root)
    assert (result.returncode, "classes c (8 of 8), d (8 of 8)" in result.stderr) == (2, True)
    assert list(ensemble.load(root / "run").classes_) == list("abcd")
    assert search(root, "--allow-removal").returncode == 0
    assert list(ensemble.load(root / "run").classes_) == list("ab")
    assert not (root / "run/removed.parquet").exists()  # The frozen members were fitted again without them.
    previous = ensemble.load(root / "run/before-update-1")
    np.testing.assert_allclose(previous.predict_proba(root / "test"), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("column", "groups", "expected"),
    [
        ("patient_id", "patient_id", 2),
        ("Patient", "patient_id", 2),
        ("patient", None, 2),
        ("note", None, None),
    ],
)
def test_training_patients_are_found_in_any_test_sheet_or_else_a_caveat_is_given(
    write_stripes, tmp_path, monkeypatch, column, groups, expected
):
    monkeypatch.setattr("search.postprocessing.finalize.write_report", lambda *_: None)
    patients = {"train": [f"Q{index // 2}" for index in range(16)], "test": ["Q0", "", "Q7", "Q99"]}
    for seed, (split, header) in enumerate([("train", "patient_id"), ("test", column)]):
        paths = sorted(write_stripes(tmp_path / split, len(patients[split]) // 2, seed=seed).glob("*/*"))
        table = {"path": paths, "label": [path.parent.name for path in paths], header: patients[split]}
        pd.DataFrame(table).to_csv(tmp_path / f"{split}.csv", index=False)
    run_search(tmp_path / "train.csv", tmp_path / "run", test=tmp_path / "test.csv", groups=groups, **GRID)
    result = ensemble.load(tmp_path / "run").ensemble
    assert (result.test_group_members, result.test_lacks_groups) == (expected or 0, expected is None)


def test_test_groups_of_arrays_are_compared_with_the_training_groups(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(20, 16, 16), dtype=np.uint8)
    arguments = {"labels": np.arange(16) % 2, "groups": np.arange(16) // 2, "test_labels": [0, 1, 0, 1]}
    run_search(images[:16], tmp_path, test=images[16:], test_groups=[7, 8, 9, 0], **arguments, **GRID)
    excluded = pd.read_csv(tmp_path / "test.csv", keep_default_na=False)["excluded"]
    assert excluded.tolist() == ["training group 7", "", "", "training group 0"]
