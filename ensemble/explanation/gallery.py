"""The output directory of `ensemble-search explain`: pictures, a page that shows them, and a table."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from PIL import Image

from ensemble.explanation.heat_maps import CHUNK_SIZE, PICTURE_SHAPE, explain_dataset, iter_pictures
from ensemble.explanation.neighbors import TrainingSample, iter_training_pictures, read_training_samples
from ensemble.inference.classifier import Classifier
from ensemble.inference.predictions import Predictions, write_table
from ensemble.report.page import TEMPLATES
from tasks.colorizations.pictures import encode_image
from tasks.data.dataset import load_dataset
from tasks.discovery.scan import Manifest
from tasks.io.atomic import check_output, is_output, write_atomic
from tasks.io.output_kinds import tag_png, tag_text
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger
from tasks.runtime.progress import track_progress

INDEX_FILE = "index.html"
NEIGHBORS_FILE = "neighbors.csv"
_HEAT_MAPS, _SAMPLES, _TRAINING = _PICTURE_DIRECTORIES = "heat_maps", "samples", "training"


def check_gallery_directory(directory: Path) -> None:
    """Raise InputError if writing the gallery could replace a file that is not an earlier explanation."""
    for path in (directory, *(directory / name for name in _PICTURE_DIRECTORIES)):
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is not a directory. Choose another --out.")
    for path in (directory / INDEX_FILE, directory / NEIGHBORS_FILE, *_list_pictures(directory)):
        check_output(path, "explanation")


def write_gallery(
    directory: Path, classifier: Classifier, manifest: Manifest, predictions: Predictions
) -> None:
    """Write the gallery of the manifest's samples, and delete the pictures of an earlier one."""
    written_paths = set()

    def write_picture(subdirectory: str, number: int, sample_id: str, image: Image.Image) -> str:
        # The number keeps names unique, and no character of an id can form a path.
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", PurePosixPath(sample_id).stem)[:80]
        name = f"{subdirectory}/{number:05}-{stem}.png"
        write_atomic(directory / name, tag_png(encode_image(image), "explanation"))
        written_paths.add(directory / name)
        return name

    training_samples = read_training_samples(classifier) if predictions.has_ood_scores else []
    neighbors = [
        [training_samples[row] for row in rows if training_samples] for rows in predictions.neighbor_rows
    ]
    neighbor_ids = {neighbor.sample for samples in neighbors for neighbor in samples}
    training_pictures = {
        name: write_picture(_TRAINING, number, name, picture)
        for number, (name, picture) in enumerate(iter_training_pictures(classifier, neighbor_ids), 1)
    }
    if not predictions.has_ood_scores:
        logger.info(
            "Note: Members of version 0.1.0 have no reference features. Train again to get neighbors."
        )
    elif not training_samples:
        logger.info("Note: A bundle has no names of training samples. Give its run to get neighbors.")
    elif len(training_pictures) < len(neighbor_ids):
        logger.info(
            "Note: Some training images are no longer where the run read them, so only their names are shown."
        )

    cards = []
    predicted = predictions.predicted
    for row, (picture, overlay) in enumerate(_iter_images(classifier, manifest, predictions)):
        name = predictions.ids[row]
        cards.append(
            {
                "sample": name,
                "label": predictions.labels[row],
                "prediction": predictions.classes[predicted[row]],
                "confidence": predictions.probabilities[row, predicted[row]],
                "is_unknown": predictions.out_of_distribution[row],
                "picture": write_picture(_SAMPLES, row + 1, name, picture),
                "heat_map": write_picture(_HEAT_MAPS, row + 1, name, overlay),
            }
        )
    page = TEMPLATES.get_template("explanations.html").render(
        name=classifier.directory.resolve().name,
        cards=list(zip(cards, neighbors, strict=True)),
        pictures=training_pictures,
    )
    write_atomic(directory / INDEX_FILE, tag_text(page, "explanation"))
    write_table(
        directory / NEIGHBORS_FILE,
        ["sample", "prediction", "heat_map", "rank", "neighbor", "neighbor_label"],
        (
            [card["sample"], card["prediction"], card["heat_map"], rank, *neighbor]
            for card, samples in zip(cards, neighbors, strict=True)
            for rank, neighbor in enumerate(samples or [TrainingSample("", "")], 1)
        ),
    )
    for path in set(_list_pictures(directory)) - written_paths:
        if is_output(path, "explanation"):
            path.unlink()


def _iter_images(
    classifier: Classifier, manifest: Manifest, predictions: Predictions
) -> Iterator[tuple[Image.Image, Image.Image]]:
    """Yield each sample's picture and its heat map for the predicted class."""
    targets = predictions.predicted
    with track_progress() as report_progress:
        for index, chunk in enumerate(manifest.iter_chunks(CHUNK_SIZE)):
            start = index * CHUNK_SIZE
            report_progress("Drawing heat maps", start, len(targets))
            dataset = load_dataset(chunk, classifier.shapes | {PICTURE_SHAPE}, classifier.record.encoding)
            explanations = explain_dataset(
                classifier, dataset, targets[start : start + CHUNK_SIZE], classifier.models
            )
            yield from zip(iter_pictures(dataset), (overlay for _, overlay in explanations), strict=True)


def _list_pictures(directory: Path) -> list[Path]:
    return [
        path
        for name in _PICTURE_DIRECTORIES
        for path in (directory / name).glob("[0-9][0-9][0-9][0-9][0-9]-*.png")
    ]
