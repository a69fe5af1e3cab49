"""The thumbnails of the report: samples that may be mislabelled, and one in every colorization."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ensemble.arrays import Floats
from ensemble.artifacts.member_names import parse_member_name
from ensemble.artifacts.schema import Ensemble
from ensemble.pool.pool import Pool
from ensemble.report.curves import predict_out_of_fold
from ensemble.report.label_errors import GALLERY_SIZE, rank_label_errors
from ensemble.report.thumbnails import Thumbnail, write_thumbnail_table
from tasks.colorizations.builtin import (
    BUILTIN_COLORIZATIONS,
    COLORIZATIONS,
    DEFAULT_COLORIZATIONS,
    RGB_COLORIZATIONS,
    render_first_view,
)
from tasks.colorizations.pictures import convert_to_image, encode_image, render_planes
from tasks.data.dataset import Dataset
from tasks.data.resize import Shape, resize_stack

_MAX_THUMBNAIL_SIZE = 96  # px
_MAX_EXAMPLE_SIZE = 224  # px
_TOP_MEMBER_COUNT = 4
_GALLERY_FACTOR = 4


def write_thumbnails(
    directory: Path, dataset: Dataset, pool: Pool, ensemble: Ensemble, large_thumbnails: list[Thumbnail]
) -> None:
    """Store `large_thumbnails`, and thumbnails of the possible label errors that they lack."""
    pool = pool.use_refit_logits()
    probabilities = predict_out_of_fold(pool, ensemble.members, ensemble.calibration)
    most_confident_sample = pool.samples[probabilities[np.arange(len(pool.labels)), pool.labels].argmax()]
    shown = {thumbnail.sample for thumbnail in large_thumbnails if thumbnail.role == "suspect"}
    others = [
        sample for sample in _select_thumbnail_samples(ensemble, pool, probabilities) if sample not in shown
    ]
    colorizations = {parse_member_name(name).colorization for name in pool.members}
    write_thumbnail_table(
        directory,
        large_thumbnails
        + _render_thumbnails(dataset, others)
        + _render_examples(dataset, most_confident_sample, colorizations),
    )


def _select_thumbnail_samples(ensemble: Ensemble, pool: Pool, probabilities: Floats) -> list[str]:
    """Return more samples than the gallery shows, to cover most label errors of another selection."""
    rows = [rank_label_errors(probabilities, pool.labels)[: _GALLERY_FACTOR * GALLERY_SIZE]]
    rows += [
        rank_label_errors(predict_out_of_fold(pool, [member]), pool.labels)[:GALLERY_SIZE]
        for member in ensemble.members[:_TOP_MEMBER_COUNT]
    ]
    return [pool.samples[row] for row in np.unique(np.concatenate(rows))]


def _render_thumbnails(dataset: Dataset, samples: list[str]) -> list[Thumbnail]:
    if not samples:
        return []
    name = DEFAULT_COLORIZATIONS[dataset.encoding.kind]
    all_planes = render_planes(_get_scaled_stacks(dataset, samples, _MAX_THUMBNAIL_SIZE), dataset.encoding)
    return [
        Thumbnail("suspect", sample, name, _encode_png(name, planes))
        for sample, planes in zip(samples, all_planes, strict=True)
    ]


def _render_examples(dataset: Dataset, sample: str, pool_colorizations: set[str]) -> list[Thumbnail]:
    kind = dataset.encoding.kind
    stack = _get_scaled_stacks(dataset, [sample], _MAX_EXAMPLE_SIZE)
    applicable = {"rgb"} if kind == "image" else set(BUILTIN_COLORIZATIONS) - {*RGB_COLORIZATIONS}
    return [
        Thumbnail(
            "example", sample, name, _encode_png(name, render_first_view(name, stack, kind == "lights")[0])
        )
        for name in dict.fromkeys([*COLORIZATIONS, *sorted(pool_colorizations)])
        if name in COLORIZATIONS and name in applicable | pool_colorizations
    ]


def _get_scaled_stacks(dataset: Dataset, samples: list[str], size: int) -> NDArray[np.float32]:
    """Return (samples, frames, side, side) in 0..255, with a side of at most `size`."""
    rows = np.array(list(map(dataset.ids.index, samples)))
    stacks = dataset.read_stacks(Shape(min(_MAX_EXAMPLE_SIZE, dataset.median_side), "pad"), rows)
    if stacks.shape[-1] > size:
        stacks = np.stack([resize_stack(stack, Shape(size, "squash")) for stack in stacks])
    return dataset.encoding.scale_pixels(stacks)


def _encode_png(colorization: str, planes: Floats) -> bytes:
    return encode_image(convert_to_image(planes, is_rgb=colorization != "channels"))
