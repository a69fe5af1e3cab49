import csv
import shutil
from collections import Counter

import numpy as np
import pytest
import tifffile
from PIL import Image
from sklearn.metrics import f1_score


def read_rows(file):
    with file.open(newline="") as stream:
        return list(csv.DictReader(stream))


@pytest.fixture
def predict(command, image_run, image_directories, tmp_path):
    def run(*flags, data=image_directories[1], run=image_run):
        return command("ensemble.predict", run, data, "--out", tmp_path / "p.csv", *flags)

    return run


def compute_macro_f1(rows):
    labels = [row["sample"].partition("/")[0] for row in rows]
    return f1_score(labels, [row["prediction"] for row in rows], average="macro")


def test_labelled_samples_are_scored_and_their_names_are_escaped(predict, tmp_path):
    result = predict()
    rows = read_rows(tmp_path / "p.csv")
    assert list(rows[0]) == [
        "sample",
        "prediction",
        "confidence",
        "p_<script>",
        "p_=1+1",
        "ood_score",
        "out_of_distribution",
    ]
    assert {row["prediction"] for row in rows} == {"<script>", "'=1+1"}
    assert sum(row["sample"].startswith("'=1+1/") for row in rows) == 12
    assert f"F1 on 24 samples: {compute_macro_f1(rows):.3f}" in result.stdout


def test_low_confidence_samples_get_no_class_and_are_counted_separately(predict, tmp_path):
    predict()
    unfiltered_rows = read_rows(tmp_path / "p.csv")
    threshold = np.median([float(row["confidence"]) for row in unfiltered_rows])
    confident_rows = [
        row
        for row in unfiltered_rows
        if float(row["confidence"]) >= threshold and row["out_of_distribution"] == "False"
    ]
    result = predict("--min-confidence", threshold, "--by", r"/(p\d)_")
    rows = read_rows(tmp_path / "p.csv")
    assert list(rows[0])[5:] == ["group", "ood_score", "out_of_distribution", "review"]
    assert [row["sample"] for row in rows if row["review"] == "False"] == [
        row["sample"] for row in confident_rows
    ]
    assert all((row["review"] == "True") == (row["prediction"] == "") for row in rows)
    assert f"{24 - len(confident_rows)} of 24" in result.stdout
    assert (
        f"the {len(confident_rows)} of them not left for review: {compute_macro_f1(confident_rows):.3f}"
        in result.stdout
    )

    expected = Counter((row["sample"].split("/")[1][:2], row["prediction"]) for row in rows)
    assert [list(row.values()) for row in read_rows(tmp_path / "p-counts.csv")] == [
        [group, "4", *(str(expected[group, name]) for name in ("<script>", "'=1+1", ""))]
        for group in ("p0", "p1", "p2", "p3", "p4", "p5")
    ]
    assert "\np5: " in result.stdout


def test_unknown_samples_are_flagged_and_count_for_review(predict, image_directories, tmp_path):
    data = shutil.copytree(image_directories[1], tmp_path / "data")
    (data / "other").mkdir()
    for index in range(3):
        Image.new("RGB", (16, 16), (255, 80 * index, 255)).save(data / f"other/p9_{index}.png")
    result = predict("--by", r"/(p\d)_", data=data)
    is_flagged = {
        row["sample"]: row["out_of_distribution"] == "True" for row in read_rows(tmp_path / "p.csv")
    }
    assert all(is_flagged[f"other/p9_{index}.png"] for index in range(3))
    assert sum(is_flagged.values()) <= 3 + 4
    assert f"Unknown samples (out_of_distribution): {sum(is_flagged.values())} of 27" in result.stdout
    assert list(read_rows(tmp_path / "p-counts.csv")[-1].values()) == ["p9", "3", "0", "0", "3"]


def test_sets_and_proportions_are_written_and_can_be_replaced(
    command, image_run, image_directories, tmp_path
):
    run = shutil.copytree(image_run, tmp_path / "run")
    arguments = "ensemble.predict", run, image_directories[1], "--out", tmp_path / "p.csv", "--by", "(png)"
    assert "run `ensemble-search select`" in command(*arguments, "--coverage", 0.9).stderr
    assert command("ensemble.select", run).returncode == 0
    assert "supports at most 0.9795" in command(*arguments, "--coverage", 0.99).stderr  # 48 of 49
    assert [command(*arguments, "--coverage", 0.97).returncode for _ in range(2)] == [0, 0]
    for row in read_rows(tmp_path / "p.csv"):
        names = row["prediction_set"].split("|")
        assert (names[0], len(names)) == (row["prediction"], int(row["set_size"]))
    rows = read_rows(tmp_path / "p-proportions.csv")
    assert sum(float(row["proportion"]) for row in rows) == pytest.approx(1, abs=1e-3)
    assert all(float(row["low"]) < 0.5 < float(row["high"]) for row in rows)


def test_near_copies_of_training_images_are_not_scored(predict, image_directories, tmp_path):
    data = shutil.copytree(image_directories[1], tmp_path / "data")
    for path in sorted(image_directories[0].glob("*/*"))[::10]:
        Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(
            data / path.parent.name / f"copy{path.name}"
        )
    result = predict(data=data)
    assert "near copies of training samples: 5 samples" in result.stdout
    assert "F1 on 24 samples" in result.stdout


def test_a_table_column_groups_samples_and_is_never_used_as_a_path(predict, image_directories, tmp_path):
    files = sorted(image_directories[1].glob("*/*"))[:3]
    table_path = tmp_path / "sheet.csv"
    table_path.write_text(f"path,Slide\n{files[0]},../x\n{files[1]},@sum\n{files[2]},../x\n")
    assert predict("--by", "slide", data=table_path).returncode == 0
    counts = read_rows(tmp_path / "p-counts.csv")
    assert [(row["group"], row["samples"]) for row in counts] == [("../x", "2"), ("'@sum", "1")]
    assert {path.name for path in tmp_path.iterdir()} == {"sheet.csv", "p.csv", "p-counts.csv"}

    table_path.write_text(f"path,Slide\n{files[0]},a\n{files[1]},\n")
    assert "is a column with empty cells for 1 id" in predict("--by", "slide", data=table_path).stderr


def test_samples_too_bright_or_too_faint_for_the_run_are_marked(
    predict, uint16_run, make_shell_stacks, tmp_path
):
    (data := tmp_path / "data").mkdir()
    for name, gain in {"bright": 40_000, "faint": 8, "usual": 4000}.items():
        stack = gain * make_shell_stacks(1, 1)[0][0] + 100 * np.arange(6)[:, None, None]
        tifffile.imwrite(data / f"{name}.tif", stack.astype(np.uint16), photometric="minisblack")
    result = predict(data=data, run=uint16_run)
    assert [row["outside_range"] for row in read_rows(tmp_path / "p.csv")] == ["True", "True", "False"]
    assert "far outside the run's range (2): bright.tif, faint.tif" in result.stdout


def test_an_unreadable_file_is_named_and_nothing_is_written(predict, image_directories, tmp_path):
    data = shutil.copytree(image_directories[1], tmp_path / "data")
    (data / "<script>/p1_1.png").write_text("no picture")
    result = predict(data=data)
    assert result.returncode == 2
    assert result.stderr.startswith(f"Error: {data}/<script>/p1_1.png is not an image")
    assert not (tmp_path / "p.csv").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--by", "("], "is not a regular expression"),
        (["--by", "p0"], "does not match 20 ids"),
        (["--min-confidence", "90"], "Give a probability"),
        (["--min-confidence", "nan"], "Give a probability"),
        (["--out", "."], "is a directory"),
        (["--out", f"{__file__}/p.csv"], "is not a writable directory"),
    ],
)
def test_bad_flags_are_refused(predict, flags, message):
    result = predict(*flags)
    assert result.returncode == 2
    assert message in result.stderr


def test_the_device_option_selects_the_cpu_and_rejects_a_missing_gpu(predict, tmp_path):
    result = predict("--device", "cuda:99")
    assert result.returncode == 2
    assert "The device cuda:99 cannot be used" in result.stderr
    assert not (tmp_path / "p.csv").exists()
    assert predict("--device", "cpu").returncode == 0


def test_an_unusable_gpu_is_reported_and_the_cpu_predicts(predict, monkeypatch):
    monkeypatch.setattr("tasks.runtime.cuda_support.has_nvidia_gpu", lambda: True)
    for module in "cuda_support", "device":
        monkeypatch.setattr(f"tasks.runtime.{module}.find_cuda_problem", lambda: "No kernels.")
    result = predict()
    assert result.returncode == 0
    assert "uses the CPU, because the GPU is unusable. No kernels." in result.stderr
