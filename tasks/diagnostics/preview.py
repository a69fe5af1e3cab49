"""A preview image of a dataset, with one row per colorization and a few columns per class."""

import io
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from tasks.colorizations.builtin import list_single_image_colorizations, render_first_view
from tasks.data.dataset import Dataset, load_dataset
from tasks.data.resize import Shape
from tasks.discovery.sample import Diagnostics
from tasks.discovery.scan import Manifest
from tasks.io.atomic import write_atomic
from tasks.io.output_kinds import tag_png

_TILE_SHAPE = Shape(128, "pad")
_COLUMN_COUNT = 16  # Exceeded if there are more classes.
_MAX_CLASSES = 48


def write_preview(manifest: Manifest, dataset: Dataset, path: Path) -> None:
    """Write a PNG of the first samples of each class, in each colorization, to `path`.

    The dataset is ordered by pixel digest, so the first samples of a class are a pseudorandom subset.
    """
    samples_by_id = {sample.id: sample for sample in manifest.samples}
    samples_by_class = defaultdict(list)
    for sample_id, label in zip(dataset.ids, dataset.labels, strict=True):
        samples_by_class[label].append(samples_by_id[sample_id])
    class_names = dataset.classes[:_MAX_CLASSES]
    samples = [
        sample
        for label in class_names
        for sample in samples_by_class[label][: max(1, _COLUMN_COUNT // len(class_names))]
    ]
    encoding = dataset.encoding
    subset = load_dataset(
        replace(manifest, samples=samples, diagnostics=Diagnostics()),
        [_TILE_SHAPE],
        reference_encoding=encoding,
    )
    scaled_stacks = encoding.scale_pixels(subset.stacks[_TILE_SHAPE])

    colorizations = sorted(
        list_single_image_colorizations(encoding.channels), key=lambda colorization: colorization != "rgb"
    )
    figure = Figure(figsize=(len(samples), len(colorizations)), dpi=_TILE_SHAPE.size)
    axes = figure.add_axes((0, 0, 1, 1))
    for row, colorization in enumerate(colorizations):
        tiles = (
            render_first_view(colorization, scaled_stacks, encoding.kind == "lights").round().astype("uint8")
        )
        strip = tiles.transpose(2, 0, 3, 1).reshape(_TILE_SHAPE.size, -1, 3)
        axes.imshow(strip, extent=(0, len(samples), row + 1, row), interpolation="nearest")
    class_offsets = [subset.labels.index(label) for label in class_names]
    axes.vlines(class_offsets[1:], 0, len(colorizations), color="white")
    axes.set(xlim=(0, len(samples)), ylim=(len(colorizations), 0))
    axes.set_yticks([row + 0.5 for row in range(len(colorizations))], colorizations)
    axes.xaxis.tick_top()
    axes.set_xticks(
        class_offsets, class_names, ha="left", rotation=20, rotation_mode="anchor", parse_math=False
    )

    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(content, format="png", bbox_inches="tight")
    write_atomic(path, tag_png(content.getvalue(), "preview"))
