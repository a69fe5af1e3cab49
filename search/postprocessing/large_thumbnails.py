"""The thumbnails that the report shows at full size: likely label errors, typical samples and heat maps."""

from dataclasses import replace

import numpy as np

from ensemble.explanation.heat_maps import THUMBNAIL_SHAPE, explain_dataset, iter_thumbnails
from ensemble.inference.classifier import Classifier
from ensemble.pool.pool import Pool
from ensemble.report.curves import predict_out_of_fold
from ensemble.report.label_errors import EXPLAINED_ERROR_COUNT, GALLERY_SIZE, find_label_errors
from ensemble.report.matrices import MAX_CLASSES
from ensemble.report.thumbnails import Thumbnail
from tasks.colorizations.builtin import (
    DEFAULT_COLORIZATIONS,
)
from tasks.colorizations.pictures import encode_image
from tasks.data.dataset import Dataset, load_dataset
from tasks.data.resize import Shape
from tasks.discovery.scan import Manifest


def render_large_thumbnails(classifier: Classifier, manifest: Manifest, pool: Pool) -> list[Thumbnail]:
    """Return the thumbnails, from files that are decoded again. Raise InputError if one has been moved."""
    pool = pool.use_refit_logits()
    probabilities = predict_out_of_fold(pool, classifier.ensemble.members, classifier.ensemble.calibration)
    errors = find_label_errors(pool, probabilities)[:GALLERY_SIZE]
    typical_classes = {
        pool.samples[np.where(pool.labels == index, probabilities[:, index], -1).argmax()]: name
        for index, name in enumerate(pool.classes[:MAX_CLASSES])
    }
    explained = [
        *typical_classes.items(),
        *((error.sample, error.prediction) for error in errors[:EXPLAINED_ERROR_COUNT]),
    ]
    name = classifier.rank_candidates()[0]  # Only one is explained, to limit the time.
    samples_by_id = {sample.id: sample for sample in manifest.samples}

    def load_samples(ids: list[str], shape: Shape) -> Dataset:
        subset = replace(manifest, samples=[samples_by_id[sample] for sample in ids])
        return load_dataset(subset, [THUMBNAIL_SHAPE, shape], classifier.record.encoding)

    shown = load_samples([*typical_classes, *(error.sample for error in errors)], THUMBNAIL_SHAPE)
    dataset = load_samples(
        [sample for sample, _ in explained], classifier.models[name].candidate.recipe.shape
    )
    targets = np.array([pool.classes.index(class_name) for _, class_name in explained])
    colorization = DEFAULT_COLORIZATIONS[dataset.encoding.kind]
    captions = [
        *(Thumbnail("class", *pair, b"") for pair in typical_classes.items()),
        *(Thumbnail("suspect", error.sample, colorization, b"") for error in errors),
        *(Thumbnail("evidence", *pair, b"") for pair in explained),
    ]
    images = [
        *iter_thumbnails(shown),
        *(overlay for _, overlay in explain_dataset(classifier, dataset, targets, [name])),
    ]
    return [
        caption._replace(image=encode_image(image, "jpeg"))
        for caption, image in zip(captions, images, strict=True)
    ]
