"""Cross-validated scores with and without inferred groups, as whole runs.

    python -m benchmarks.leaks OUTPUT_DIRECTORY DATA_DIRECTORY

DATA_DIRECTORY holds malaria/ and suite/. Every run is the same small grid of frozen DINOv2, so that the runs
of one data set differ only in their groups. Finished runs stay in OUTPUT_DIRECTORY.
"""

import logging
import re
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.grouping import rotate_image
from ensemble.artifacts.schema import read_ensemble
from search import run_search

RECIPE = {
    "size": 84,
    "fit": "squash",
    "frozen": True,
    "refit": True,
    "pooling": "depths",
    "turns": 1,
    "balance": 1,
}
HEADS = ["kernel_rbf", "kernel_linear", "kernel_final", "kernel_outlier"]
SETTINGS = {"backbones": ["dinov2"], "folds": 3, "recipe": RECIPE | {"heads": HEADS}}
TRUE_GROUPS = r"([^/]+)__"


def write_patient_sheet(directory, cells):
    """Return a sheet with a patient_id column, in which each patient has a random label."""
    paths = sorted(cells.glob("*/*"))
    patients = [re.match(r"C\d+", path.name)[0] for path in paths]
    names = sorted(set(patients))
    labels = dict(zip(names, np.random.default_rng(0).choice(["a", "b"], len(names)), strict=True))
    directory.mkdir(parents=True, exist_ok=True)
    for index, path in enumerate(paths):  # The names must not give the patient away.
        shutil.copyfile(path, directory / f"{index}.png")
    columns = {"image": [f"{index}.png" for index in range(len(paths))], "patient_id": patients}
    pd.DataFrame(columns | {"label": list(map(labels.get, patients))}).to_csv(
        directory / "sheet.csv", index=False
    )
    return directory / "sheet.csv"


def write_turned_copies(directory, cells):
    """Return class directories with 20 flipped and rotated JPEG copies of each cell, under a random label."""
    rng = np.random.default_rng(0)
    for path in sorted(cells.glob("*/*"))[::20]:
        class_directory = directory / rng.choice(["a", "b"])
        class_directory.mkdir(parents=True, exist_ok=True)
        for _ in range(20):
            rotate_image(Image.open(path), rng).save(class_directory / f"{rng.integers(10**12)}.jpg")
    return directory


def write_without_prefix(directory, source):
    for path in source.glob("*/*"):
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, directory / path.parent.name / path.name.partition("__")[2])
    return directory


def measure_run(run, data, **options):
    """Return the estimate, and the test score if there is one, as text."""
    if not (run / "report.html").exists():
        for features in run.parent.glob("*/features"):  # They do not depend on the groups.
            if features.parent != run:
                shutil.copytree(features, run / "features", dirs_exist_ok=True)
        run_search(data, run, **SETTINGS, **options)
    ensemble = read_ensemble(run / "ensemble.json")
    score, low, high = ensemble.estimate.model_dump().values()
    return f"{score:.3f} ({low:.3f} to {high:.3f})" + (
        f"; test {ensemble.test.score:.3f}" if ensemble.test else ""
    )


def main():
    logging.basicConfig()  # Silences the runs' summaries.
    output, data = map(Path, sys.argv[1:])
    cells = data / "malaria/train"
    tiles = data / "suite/tiles/train"
    breakhis = data / "suite/breakhis/train"
    # The data, and the data and pattern of its true groups.
    cases = {
        "patients": (write_patient_sheet(output / "data/patients", cells), None),
        "copies": (write_turned_copies(output / "data/copies", cells), None),
        "tiles": (tiles, tiles),
        "tiles without prefix": (write_without_prefix(output / "data/tiles", tiles), tiles),
        "breakhis": (breakhis, breakhis),
    }
    print("| data | no option | true groups |\n|---|---|---|")
    for name, (path, grouped_path) in cases.items():
        runs = output / name.split()[0]
        reference = measure_run(runs / "true", grouped_path, groups=TRUE_GROUPS) if grouped_path else ""
        print(f"| {name} | {measure_run(runs / name, path)} | {reference} |", flush=True)

    print("\n| data | no option | every sample its own group |\n|---|---|---|")
    for path in (data / "suite/forams", data / "suite/pollen", data / "suite/plantdoc", data / "jurkat"):
        runs = output / path.name
        options = {"data": path / "train", "test": path / "test"}
        inferred = measure_run(runs / "inferred", **options)
        with patch("search.storage.run_data.infer_groups", lambda dataset, *_, **__: (dataset, None)):
            independent = measure_run(runs / "none", **options)
        print(f"| {path.name} | {inferred} | {independent} |", flush=True)


if __name__ == "__main__":
    main()
