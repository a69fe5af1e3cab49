"""Heat maps of an ensemble's evidence, and the thumbnails that show them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ensemble.arrays import Floats, Ints
from ensemble.inference.classifier import Classifier
from tasks.colorizations.builtin import COLORIZATIONS
from tasks.colorizations.pictures import convert_to_image, overlay_heat_map, render_planes
from tasks.data.dataset import Dataset
from tasks.data.resize import Shape, get_inner_size, resize_frames
from tasks.inference.saliency import compute_saliency, invert_transform

THUMBNAIL_SHAPE = Shape(320, "squash")
CHUNK_SIZE = 64  # The samples whose thumbnails are in memory at once.
_TILE_SIDE = 160  # Bounds each channel where channels are shown side by side.


class Explanation(NamedTuple):
    heat_map: Floats  # (height, width) in 0..1, with the sample's aspect ratio.
    overlay: Image.Image


def iter_thumbnails(dataset: Dataset) -> Iterator[Image.Image]:
    """Yield a thumbnail of each sample. `dataset` must have stacks of `THUMBNAIL_SHAPE`."""
    is_tiled = dataset.encoding.kind == "channels"
    for planes in _iter_planes(dataset, _TILE_SIDE if is_tiled else THUMBNAIL_SHAPE.size):
        yield convert_to_image(planes, is_rgb=not is_tiled)


def explain_dataset(
    classifier: Classifier,
    dataset: Dataset,
    targets: Ints,
    candidate_names: Iterable[str],
) -> list[Explanation]:
    """Return the evidence of the named candidates for each sample's class in `targets`."""
    all_planes = list(_iter_planes(dataset, THUMBNAIL_SHAPE.size))
    totals: list[Floats] = [np.zeros(planes.shape[1:]) for planes in all_planes]
    for name in candidate_names:
        models = classifier.models[name]
        head_weights = {
            head: member.weight / member.temperature for head, member in classifier.members[name].items()
        }
        maps = compute_saliency(
            models,
            models.colorize_dataset(dataset),
            head_weights,
            targets.astype(np.int64),
            classifier.device,
        )
        shape = models.candidate.recipe.shape
        if locate := COLORIZATIONS[models.candidate.colorization].locate:
            matrices = locate(torch.from_numpy(dataset.encoding.scale_pixels(dataset.read_stacks(shape))))
            maps = invert_transform(torch.from_numpy(maps)[:, None], matrices)[:, 0].numpy()
        for total, values, (width, height) in zip(totals, maps, dataset.sizes, strict=True):
            inner_height, inner_width = get_inner_size(height, width, shape)
            top = (shape.size - inner_height) // 2
            left = (shape.size - inner_width) // 2
            inner = values[None, top : top + inner_height, left : left + inner_width]
            total += resize_frames(inner, total.shape[0], total.shape[1])[0]
    heat_maps = [total.clip(min=0) / max(float(total.max()), 1e-30) for total in totals]
    return [
        Explanation(heat_map, overlay_heat_map(planes, heat_map))
        for planes, heat_map in zip(all_planes, heat_maps, strict=True)
    ]


def _iter_planes(dataset: Dataset, longer_side: int) -> Iterator[Floats]:
    """Yield each sample's planes for display, with its own aspect ratio."""
    all_planes = render_planes(
        dataset.encoding.scale_pixels(dataset.stacks[THUMBNAIL_SHAPE]), dataset.encoding
    )
    for planes, (width, height) in zip(all_planes, dataset.sizes, strict=True):
        yield resize_frames(
            planes.astype(np.float32), *get_inner_size(height, width, Shape(longer_side, "pad"))
        )
