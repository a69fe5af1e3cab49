"""The output directory of `ensemble-search explain`: thumbnails, a page that shows them, and a table."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from PIL import Image

from ensemble.explanation.heat_maps import CHUNK_SIZE, THUMBNAIL_SHAPE, explain_dataset, iter_thumbnails
from ensemble.explanation.neighbors import TrainingSample, iter_training_thumbnails, read_training_samples
from ensemble.inference.classifier import Classifier
from ensemble.inference.predictions import Predictions, write_table
from ensemble.report.page import TEMPLATES
from tasks.colorizations.pictures import encode_image
from tasks.data.dataset import load_dataset
from tasks.discovery.scan import Manifest
from tasks.io.atomic import check_output, create_output_list, is_output, write_atomic
from tasks.io.output_kinds import OUTPUT_LIST_FILE, tag_png, tag_text
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger
from tasks.runtime.progress import track_progress

INDEX_FILE = "index.html"
NEIGHBORS_FILE = "neighbors.csv"
_HEAT_MAPS, _SAMPLES, _TRAINING = _THUMBNAIL_DIRECTORIES = "heat_maps", "samples", "training"


def check_gallery_directory(directory: Path) -> None:
    """Raise InputError if writing the gallery could replace a file that is not an earlier explanation."""
    for path in (directory, *(directory / name for name in _THUMBNAIL_DIRECTORIES)):
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is not a directory. Choose another --out.")
    for path in (directory / INDEX_FILE, directory / NEIGHBORS_FILE, *_list_thumbnails(directory)):
        check_output(path, "explanation")
    check_output(directory / OUTPUT_LIST_FILE, "outputs")


def write_gallery(
    directory: Path, classifier: Classifier, manifest: Manifest, predictions: Predictions
) -> None:
    """Write the gallery of the manifest's samples, and delete the thumbnails of an earlier one."""
    create_output_list(directory)
    written_paths = set()

    def write_thumbnail(subdirectory: str, number: int, sample_id: str, image: Image.Image) -> str:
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
    training_thumbnails = {
        name: write_thumbnail(_TRAINING, number, name, thumbnail)
        for number, (name, thumbnail) in enumerate(iter_training_thumbnails(classifier, neighbor_ids), 1)
    }
    if not predictions.has_ood_scores:
        logger.info(
            "Note: Members of version 0.1.0 have no reference features. Train again to get neighbors."
        )
    elif not training_samples:
        logger.info("Note: A bundle has no names of training samples. Give its run to get neighbors.")
    elif len(training_thumbnails) < len(neighbor_ids):
        logger.info(
            "Note: Some training images are no longer where the run read them, so only their names are shown."
        )

    cards = []
    predicted = predictions.predicted
    for row, (thumbnail, overlay) in enumerate(_iter_images(classifier, manifest, predictions)):
        name = predictions.ids[row]
        cards.append(
            {
                "sample": name,
                "label": predictions.labels[row],
                "prediction": predictions.classes[predicted[row]],
                "confidence": predictions.probabilities[row, predicted[row]],
                "is_unknown": predictions.out_of_distribution[row],
                "thumbnail": write_thumbnail(_SAMPLES, row + 1, name, thumbnail),
                "heat_map": write_thumbnail(_HEAT_MAPS, row + 1, name, overlay),
            }
        )
    page = TEMPLATES.get_template("explanations.html").render(
        name=classifier.directory.resolve().name,
        cards=list(zip(cards, neighbors, strict=True)),
        thumbnails=training_thumbnails,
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
    for path in set(_list_thumbnails(directory)) - written_paths:
        if is_output(path, "explanation"):
            path.unlink()


def _iter_images(
    classifier: Classifier, manifest: Manifest, predictions: Predictions
) -> Iterator[tuple[Image.Image, Image.Image]]:
    """Yield each sample's thumbnail and its heat map for the predicted class."""
    targets = predictions.predicted
    with track_progress() as report_progress:
        for index, chunk in enumerate(manifest.iter_chunks(CHUNK_SIZE)):
            start = index * CHUNK_SIZE
            report_progress("Drawing heat maps", start, len(targets))
            dataset = load_dataset(chunk, classifier.shapes | {THUMBNAIL_SHAPE}, classifier.record.encoding)
            explanations = explain_dataset(
                classifier, dataset, targets[start : start + CHUNK_SIZE], classifier.models
            )
            yield from zip(iter_thumbnails(dataset), (overlay for _, overlay in explanations), strict=True)


def _list_thumbnails(directory: Path) -> list[Path]:
    return [
        path
        for name in _THUMBNAIL_DIRECTORIES
        for path in (directory / name).glob("[0-9][0-9][0-9][0-9][0-9]-*.png")
    ]
