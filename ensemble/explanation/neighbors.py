"""The names, labels and thumbnails of the training samples that are nearest to new ones."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ensemble.explanation.heat_maps import CHUNK_SIZE, THUMBNAIL_SHAPE, iter_thumbnails
from ensemble.inference.classifier import Classifier
from tasks.data.dataset import load_valid_samples
from tasks.discovery.scan import list_samples
from tasks.runtime.errors import InputError


class TrainingSample(NamedTuple):
    sample: str
    label: str


def read_training_samples(classifier: Classifier) -> list[TrainingSample]:
    """Return the rows of samples.parquet. A bundle has none, because it holds no names."""
    table = classifier.training_samples
    return [] if table is None else [TrainingSample(**row) for row in table.to_pylist()]


def iter_training_thumbnails(
    classifier: Classifier, ids: Collection[str]
) -> Iterator[tuple[str, Image.Image]]:
    """Yield each of `ids` whose file is still where the run read it, and unchanged, with its thumbnail."""
    record = classifier.record
    if not ids or not record.data:
        return
    with suppress(InputError):
        manifest = list_samples(Path(record.data), record.layout)
        manifest = replace(manifest, samples=[sample for sample in manifest.samples if sample.id in ids])
        for chunk in manifest.iter_chunks(CHUNK_SIZE):
            if dataset := load_valid_samples(chunk, [THUMBNAIL_SHAPE], record.encoding)[0]:
                for name, digest, thumbnail in zip(
                    dataset.ids, dataset.digests, iter_thumbnails(dataset), strict=True
                ):
                    if digest in classifier.fingerprints:
                        yield name, thumbnail
