import json
import resource
import subprocess
import sys

import numpy as np
import tifffile
from PIL import Image

from search.config.settings import Settings
from search.storage.backend import Store
from search.storage.run_data import reconcile_samples
from tasks.check import main
from tasks.diagnostics.summary import summarize_data
from tasks.discovery.layout import Layout
from tests.tasks.image_files import load_data, make_noise, write_image, write_noise_images


def run_check(*arguments, **options):
    command = [sys.executable, "-m", "tasks.check", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def test_json_summarizes_the_data(tmp_path):
    write_noise_images(tmp_path, ["train/a/P1.png", "train/[bold]/P2.png", "test/a/P3.png"])
    write_image(tmp_path / "train/a/P4.png", make_noise(0))
    (tmp_path / "train/a/notes.txt").touch()
    process = run_check(tmp_path, "--json", "--groups", r"P\d")
    report = json.loads(process.stdout)
    assert (process.returncode, process.stderr) == (0, "")
    assert {
        "samples": 3,
        "classes": {"[bold]": 1, "a": 2},
        "channels": 3,
        "bits": 8,
        "groups": 3,
        "duplicates": [["train/a/P1.png", "train/a/P4.png"]],
        "test": {"samples": 1, "classes": {"a": 1}},
        "skipped": [{"path": str(tmp_path / "train/a/notes.txt"), "reason": "not an image"}],
        "problems": [],
    }.items() <= report.items()


def test_problems_of_both_splits_exit_2_after_the_summary(tmp_path):
    write_noise_images(tmp_path, ["train/a/1.png", "train/b/2.png", "test/a/3.png", "test/c/4.png"])
    (tmp_path / "train/a/empty.png").touch()
    (tmp_path / "test/a/text.png").write_text("text")
    process = run_check(tmp_path)
    assert process.returncode == 2
    assert process.stdout.startswith("2 samples: 8-bit images, 8 px")
    assert "empty.png is empty" in process.stderr
    assert "the training data lacks: c." in process.stderr
    assert "text.png is not an image" in process.stderr


def test_json_is_printed_even_when_nothing_can_be_read(tmp_path):
    process = run_check(tmp_path / "nowhere", "--json")
    assert process.returncode == 2
    assert "nowhere does not exist" in json.loads(process.stdout)["problems"][0]


def test_oversized_image_is_rejected_within_two_gigabytes(tmp_path):
    write_noise_images(tmp_path, ["a/1.png", "b/2.png"])
    tile = tifffile.TIFF.COMPRESSORS[8](np.zeros((4096, 4096), np.uint8))
    tiff_options = {"shape": (50_000, 50_000), "dtype": np.uint8, "tile": (4096, 4096), "compression": 8}
    tifffile.imwrite(tmp_path / "a/slide.tif", iter([tile] * 13**2), **tiff_options)
    process = run_check(
        tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
    )
    assert process.returncode == 2
    assert "slide.tif is 50,000 × 50,000 px; the limit" in process.stderr


def test_check_reports_the_groups_of_a_run(tmp_path):
    write_noise_images(tmp_path, [f"{'ab'[index % 2]}/{index}.png" for index in range(24)])
    for index in range(0, 6, 2):
        Image.open(tmp_path / f"a/{index}.png").resize((64, 64)).save(tmp_path / f"a/{index}.png")
        Image.open(tmp_path / f"a/{index}.png").save(tmp_path / f"a/copy{index}.jpg", quality=95)
    summary = summarize_data(tmp_path, Layout())
    run = reconcile_samples(load_data(tmp_path), Settings(), 3, Store(tmp_path, tmp_path), None)
    assert summary.train.groups == run.dataset.groups
    assert summary.to_json()["groups"] == 24
    assert summary.to_json()["sources"]["groups"] == run.grouping.describe()


def test_preview_shows_each_class(tmp_path):
    colors = {"red $x^$": (200, 10, 10), "緑": (10, 200, 10)}
    for name, color in colors.items():
        write_image(tmp_path / "data" / name / "1.png", np.full((8, 8, 3), color, np.uint8))
    main(tmp_path / "data", pictures=tmp_path / "preview.png")
    preview = np.asarray(Image.open(tmp_path / "preview.png").convert("RGB"))
    assert all((preview == color).all(axis=2).sum() > 100**2 for color in colors.values())
