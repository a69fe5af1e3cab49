"""How many planted copies the near-copy rule finds, and how many independent test samples it drops.

    python -m benchmarks.grouping accuracy DATA_DIRECTORY [--tune] [NAME...]
    python -m benchmarks.grouping scaling [SAMPLE_COUNT...]
    python -m benchmarks.grouping leaks DATA_DIRECTORY OUTPUT_DIRECTORY

DATA_DIRECTORY holds suite/, malaria/ and jurkat/. With --tune, a third of each training split stands in for
the test split, which is not read. "Grouped" copies are added to the training data, and count as found if
they share their original's set. "Excluded" copies are added to the test data, one for each original.
`leaks` runs one small grid of frozen DINOv2 on data with planted or hidden groups.
"""

import io
import logging
import re
import shutil
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageOps
from scipy.ndimage import gaussian_filter

from ensemble.artifacts.fingerprints import decode_descriptors, encode_descriptors, find_training_copies
from ensemble.artifacts.schema import read_ensemble
from tasks.data.dataset import Dataset
from tasks.data.decoding import decode_stack
from tasks.data.folds import encode_values
from tasks.data.resize import Shape, resize_stack
from tasks.data.synthetic import SPECIES, render_shell
from tasks.grouping.near_copies import find_near_copies
from tasks.grouping.updates import StoredSample

COPY_COUNTS = (2, 2, 2, 2, 3, 3, 5, 5, 10, 20, 50) * 2
EXCLUDED_COPY_COUNT = 100
RECIPE = {"size": 84, "fit": "squash", "frozen": True, "refit": True, "pooling": "depths", "turns": 1}
HEADS = ["kernel_rbf", "kernel_linear", "kernel_final", "kernel_outlier"]
SETTINGS = {"backbones": ["dinov2"], "folds": 3, "recipe": RECIPE | {"balance": 1, "heads": HEADS}}


class Sample(NamedTuple):
    image: Image.Image
    label: str
    group: str


def compress_image(image, rng):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=int(rng.integers(60, 96)))
    return Image.open(buffer)


def rotate_image(image, rng):
    image = ImageOps.mirror(image) if rng.random() < 0.5 else image
    return image.rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR)


def crop_image(image, rng):
    fraction = rng.uniform(0.02, 0.1)
    corner = fraction * rng.random(2)
    return image.crop(tuple(np.rint(np.r_[corner, corner + 1 - fraction] * (image.size * 2))))


def change_exposure(image, rng):
    gain, gamma = rng.uniform(0.75, 1.25, 2)
    return image.point(lambda value: min(255, round(255 * gain * (value / 255) ** gamma)))


def make_copy(image, rng):
    """Return the image after two of the four changes."""
    changes = rotate_image, crop_image, change_exposure, compress_image
    for index in sorted(rng.choice(len(changes), 2, replace=False)):
        image = changes[index](image, rng)
    return image


def draw_spot(rng):
    y, x = np.mgrid[:64, :64] - rng.uniform(8, 56, (2, 1, 1))
    pixels = rng.normal(10, 3, x.shape) + 200 * np.exp(-(x**2 + y**2) / rng.uniform(4, 32))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def draw_silhouette(rng):
    angles = np.linspace(0, 2 * np.pi, 90)
    radii = 1 + sum(rng.normal(0, 0.25 / k) * np.cos(k * angles + rng.uniform(0, 7)) for k in range(2, 8))
    points = rng.uniform(18, 30) * radii * np.exp(1j * angles) + complex(*rng.normal(48, 3, 2))
    image = Image.new("L", (96, 96), 255)
    ImageDraw.Draw(image).polygon(list(zip(points.real, points.imag, strict=True)), fill=0)
    return image


def draw_shell(rng):
    stack = render_shell(SPECIES[rng.choice(list(SPECIES))], 64, rng)
    return Image.fromarray(stack.mean(axis=0).round().astype(np.uint8))


def read_split(directory):
    """Return the samples. Stacks become one 8-bit frame, so that they can be saved as JPEG."""
    samples = []
    for path in sorted(directory.glob("*/*")):
        pixels = decode_stack([path]).pixels
        if pixels.dtype != np.uint8:
            mean = pixels.mean(axis=0, keepdims=True)
            pixels = (220 * (mean - mean.min()) / (np.ptp(mean) or 1)).astype(np.uint8)
        image = Image.fromarray(pixels.transpose(1, 2, 0).squeeze())
        samples.append(Sample(image, path.parent.name, path.name.partition("__")[0]))
    return samples


def read_splits(data, name, is_tuning, rng):
    if draw := {"spots": draw_spot, "silhouettes": draw_silhouette, "shells": draw_shell}.get(name):
        samples = [Sample(draw(rng), str(index % 2), str(index)) for index in range(900)]
        return samples[:600], samples[600:]
    directory = data / name if (data / name).exists() else data / "suite" / name
    train = read_split(directory / "train")
    if not is_tuning:
        return train, read_split(directory / "test")
    test_groups = set(rng.permutation(sorted({sample.group for sample in train}))[::3])
    return [[s for s in train if (s.group in test_groups) == is_test] for is_test in (False, True)]


def encode_images(images):
    thumbnails = [
        resize_stack(np.atleast_3d(image).transpose(2, 0, 1), Shape(48, "squash")) for image in images
    ]
    sizes = [image.size for image in images]
    return encode_descriptors(Dataset(sizes, [], [], None, [], {}, None, sizes=sizes, thumbnails=thumbnails))


def measure_accuracy(train, test, rng):
    """Return the fractions of grouped copies, of excluded copies and of dropped test samples."""
    descriptors = encode_images([sample.image for sample in train])
    originals = np.repeat(rng.choice(len(train), len(COPY_COUNTS), replace=False), COPY_COUNTS)
    copies = encode_images([make_copy(train[row].image, rng) for row in originals])
    # One label: in a small class, 50 copies would count as a uniform class.
    sets = find_near_copies(decode_descriptors(descriptors + copies), np.zeros(len(train) + len(copies), int))
    grouped = np.mean(sets[len(train) :] == sets[originals])

    fingerprints = {
        str(row): [StoredSample(str(row), sample.label, None, 0, str(row), descriptors[row])]
        for row, sample in enumerate(train)
    }
    sources = [train[row] for row in rng.choice(len(train), EXCLUDED_COPY_COUNT, replace=False)]
    test = test + [sample._replace(image=make_copy(sample.image, rng)) for sample in sources]
    reasons = find_training_copies(
        fingerprints,
        [f"test{row}" for row in range(len(test))],
        encode_images([sample.image for sample in test]),
        [sample.label for sample in test],
    )
    is_dropped, is_excluded = np.split(np.not_equal(reasons, ""), [-EXCLUDED_COPY_COUNT])
    return grouped, is_excluded.mean(), is_dropped.mean()


def print_accuracy(data, *names):
    is_tuning = "--tune" in names
    suite = sorted(path.name for path in Path(data, "suite").iterdir() if path.is_dir())
    print("| data | copies grouped | copies excluded | test samples dropped |\n|---|---:|---:|---:|")
    for name in names[is_tuning:] or [*suite, "malaria", "jurkat", "spots", "silhouettes", "shells"]:
        rng = np.random.default_rng(0)
        fractions = measure_accuracy(*read_splits(Path(data), name, is_tuning, rng), rng)
        print(f"| {name} | {' | '.join(f'{fraction:.1%}' for fraction in fractions)} |", flush=True)


def print_scaling(*counts):
    """Time the search among random textures, a tenth of which are copies."""
    print("| samples | CPU seconds | copies found | originals wrongly joined |\n|---:|---:|---:|---:|")
    for count in map(int, counts or (2000, 27_000, 100_000)):
        rng = np.random.default_rng(0)
        images = [
            Image.fromarray((128 + 150 * gaussian_filter(rng.normal(size=(64, 64)), 2)).astype(np.uint8))
            for _ in range(count - count // 10)
        ]
        copies = [make_copy(image, rng) for image in images[: count // 10]]
        descriptors = decode_descriptors(encode_images(images + copies))
        started_at = time.process_time()
        sets = find_near_copies(descriptors, encode_values([None] * count))
        seconds = time.process_time() - started_at
        found = np.mean(sets[: len(copies)] == sets[len(images) :])
        joined_count = len(images) - len(set(sets[: len(images)]))
        print(f"| {count:,} | {seconds:.1f} | {found:.1%} | {joined_count} |", flush=True)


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
    """Return the cross-validated estimate and its interval, as text."""
    from search import run_search  # The tests of near copies import this module, and need no search.

    for features in run.parent.glob("*/features"):  # They do not depend on the groups.
        if features.parent != run:
            shutil.copytree(features, run / "features", dirs_exist_ok=True)
    run_search(data, run, **SETTINGS, **options)
    score, low, high = read_ensemble(run / "ensemble.json").estimate.model_dump().values()
    return f"{score:.3f} ({low:.3f} to {high:.3f})"


def print_leaks(*directories):
    logging.basicConfig()  # Silences the runs' summaries.
    data, output = map(Path, directories)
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
        reference = measure_run(runs / "true", grouped_path, groups=r"([^/]+)__") if grouped_path else ""
        print(f"| {name} | {measure_run(runs / name, path)} | {reference} |", flush=True)


if __name__ == "__main__":
    {"accuracy": print_accuracy, "scaling": print_scaling, "leaks": print_leaks}[sys.argv[1]](*sys.argv[2:])
