import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ensemble import load
from ensemble.artifacts.run_record import read_run_record
from ensemble.explanation.heat_maps import THUMBNAIL_SHAPE, explain_dataset
from tasks.data.dataset import load_dataset
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples


def write_squares(directory, count, seed, margin=0):
    """Write wide images whose class is the colour of a square. Return its centres as fractions: (y, x)."""
    rng = np.random.default_rng(seed)
    centers = {}
    for index in range(count):
        pixels = rng.integers(90, 130, (32, 48, 3), np.uint8)
        top, left = rng.integers(margin, (22 - margin, 38 - margin))
        pixels[top : top + 10, left : left + 10] = 255 * np.eye(3)[2 * (index % 2)]
        name = f"{('red', '<blue>')[index % 2]}/{index}.png"
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / name)
        centers[name] = (top + 5) / 32, (left + 5) / 48
    return centers


@pytest.mark.parametrize(
    "recipe",
    [
        {"frozen": True, "pooling": "depths", "heads": ("kernel_rbf",), "fit": "squash"},
        {"frozen": True, "heads": ("ridge",), "orientation": 1},
        {"frozen": True, "heads": ("ridge",), "orientation": 7, "zoom": 1.5, "fit": "squash"},
        {"frozen": True, "heads": ("ridge",), "colorization": "foreground", "fit": "squash"},
        {"epochs": 25, "turns": 2},
    ],
)
def test_the_peak_lies_on_the_cue(write_run, tmp_path, recipe):
    margin = 6 if "zoom" in recipe else 0
    write_squares(tmp_path / "train", 60, 0, margin)
    centers = write_squares(tmp_path / "new", 10, 1, margin)
    classifier = load(write_run(tmp_path / "run", tmp_path / "train", [{"size": 48} | recipe]))
    manifest = list_samples(tmp_path / "new", Layout())
    dataset = load_dataset(manifest, classifier.shapes | {THUMBNAIL_SHAPE}, classifier.record.encoding)
    targets = np.array([classifier.record.classes.index(label) for label in dataset.labels])
    hit_count = 0
    for name, (heat_map, _) in zip(
        dataset.ids, explain_dataset(classifier, dataset, targets, classifier.models), strict=True
    ):
        peak = np.array(np.unravel_index(heat_map.argmax(), heat_map.shape)) / heat_map.shape
        hit_count += (np.abs(peak - centers[name]) <= (5 / 32, 5 / 48)).all()
    assert hit_count >= 9


def test_the_gallery_shows_neighbors_and_replaces_only_its_own_files(command, write_run, tmp_path):
    write_squares(tmp_path / "train", 30, seed=0)
    run = write_run(tmp_path / "run", tmp_path / "train", [{"frozen": True, "heads": ("ridge",)}])
    record = read_run_record(run).model_copy(update={"data": str(tmp_path / "train")})
    (run / "run.json").write_text(record.model_dump_json())
    out = tmp_path / "out"
    assert command("ensemble.explain", run, tmp_path / "train", "--out", out).returncode == 0
    nearest = pd.read_csv(out / "neighbors.csv").query("rank == 1")
    assert list(nearest["neighbor"]) == list(nearest["sample"])
    assert len(list(out.glob("*/*.png"))) == 3 * 30
    page = (out / "index.html").read_text()
    assert "&lt;blue&gt;" in page
    assert "<blue>" not in page

    (out / "heat_maps/mine.png").write_text("mine")
    arguments = "ensemble.explain", run, tmp_path / "train/red/0.png", "--out", out
    assert command(*arguments).returncode == 0
    assert sorted(path.name for path in out.glob("heat_maps/*")) == ["00001-0.png", "mine.png"]
    (out / "index.html").write_text("mine")
    assert (command(*arguments).returncode, (out / "index.html").read_text()) == (2, "mine")
