"""How often the peak of a heat map lies on a planted class cue, for frozen and fine-tuned members.

    python -m benchmarks.explanation OUTPUT_DIRECTORY BACKGROUNDS

BACKGROUNDS holds class directories of colour images, whose own classes are ignored. Each image gets one disc,
whose colour or drawing is its class. Decoys are a white and a black disc in every image. The runs are kept in
OUTPUT_DIRECTORY, so the same command resumes.
"""

import logging
import sys
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ensemble import load
from ensemble.explanation.heat_maps import PICTURE_SHAPE, explain_dataset
from search import run_search
from tasks.data.dataset import load_dataset
from tasks.discovery.arrays import list_given_samples

SIDE = 160
CELL_COUNT = 5  # Along each side. Each disc lies in a cell of its own, at a random offset.
RADIUS = 13
TRAIN_COUNT = 200
TEST_COUNT = 50
FROZEN = {"frozen": True, "refit": True, "pooling": "depths", "turns": 1, "size": 112}
FROZEN["heads"] = ["kernel_rbf", "kernel_linear", "kernel_final", "kernel_outlier"]
MEMBERS = {
    "frozen dinov2": ("dinov2", FROZEN),
    "frozen convnext": ("convnext", FROZEN | {"size": 96}),
    "fine-tuned resnet18": ("resnet18", {"size": 64, "drop_stages": 2, "epochs": 16, "turns": 2}),
}


def draw_cue(canvas, x, y, label, cue):
    if cue == "colour":
        canvas.circle((x, y), RADIUS, fill=("blue", "red")[label])
        return
    canvas.circle((x, y), RADIUS, fill="white")
    if label:
        canvas.line((x - 9, y, x + 9, y), "black", 4)
        canvas.line((x, y - 9, x, y + 9), "black", 4)
    else:
        canvas.circle((x, y), 8, outline="black", width=4)


def plant_cues(paths, cue, has_decoys):
    """Return the images, their labels and the centres of their cues as fractions of the side: (y, x)."""
    rng = np.random.default_rng(0)
    images = []
    labels = rng.integers(2, size=len(paths))
    centers = []
    cell_size = SIDE // CELL_COUNT
    for path, label in zip(paths, labels, strict=True):
        image = Image.open(path).convert("RGB").resize((SIDE, SIDE))
        cells = np.stack(np.divmod(rng.choice(CELL_COUNT**2, 3, replace=False), CELL_COUNT), axis=1)
        positions = cell_size * cells + rng.integers(RADIUS, cell_size - RADIUS, (3, 2))
        canvas = ImageDraw.Draw(image)
        draw_cue(canvas, *positions[0, ::-1], label, cue)
        for (y, x), color in zip(positions[1:], ("white", "black") * has_decoys, strict=False):
            canvas.circle((x, y), RADIUS, fill=color)
        images.append(np.asarray(image))
        centers.append(positions[0] / SIDE)
    return images, labels, np.array(centers)


def measure_hit_rate(run, backbone, recipe, images, labels, centers):
    """Return the fraction of test images whose peak is on the cue, and the accuracy."""
    options = {"backbones": [backbone], "recipe": recipe, "folds": 2}
    if not (run / "report.html").exists():
        run_search(images[:TRAIN_COUNT], run, labels=labels[:TRAIN_COUNT], **options)
    classifier = load(run)
    manifest = list_given_samples(images[TRAIN_COUNT:], encoding=classifier.record.encoding)
    dataset = load_dataset(manifest, classifier.shapes | {PICTURE_SHAPE}, classifier.record.encoding)
    predicted = classifier.classify_dataset(dataset).probabilities.argmax(axis=1)
    peaks = [
        (np.array(np.unravel_index(heat_map.argmax(), heat_map.shape)) + 0.5) / heat_map.shape
        for heat_map, _ in explain_dataset(classifier, dataset, predicted, classifier.models)
    ]
    distances = np.linalg.norm(peaks - centers[TRAIN_COUNT:], axis=1)
    return np.mean(distances <= RADIUS / SIDE), np.mean(predicted == labels[TRAIN_COUNT:])


def main():
    logging.basicConfig()  # Silences the runs' summaries.
    output_directory, backgrounds = map(Path, sys.argv[1:])
    paths = np.random.default_rng(0).permutation(sorted(backgrounds.glob("*/*")))[: TRAIN_COUNT + TEST_COUNT]
    print(f"| cue | {' | '.join(MEMBERS)} |\n|---|{'---:|' * len(MEMBERS)}")
    for has_decoys, cue in product((False, True), ("colour", "drawing")):
        name = cue + " with decoys" * has_decoys
        data = plant_cues(paths, cue, has_decoys)
        results = (
            measure_hit_rate(output_directory / name / backbone, backbone, recipe, *data)
            for backbone, recipe in MEMBERS.values()
        )
        print(
            f"| {name} | {' | '.join(f'{hits:.0%} ({accuracy:.0%})' for hits, accuracy in results)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
