import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from ensemble.config import Selection
from ensemble.report.curves import predict_out_of_fold
from ensemble.report.label_errors import GALLERY_SIZE, find_label_errors
from ensemble.report.thumbnails import read_thumbnail_table
from ensemble.selection.build import build_ensemble
from search.postprocessing.thumbnails import write_thumbnails
from tasks.colorizations.builtin import COLORIZATIONS
from tasks.data.dataset import Dataset
from tasks.data.resize import Shape
from tasks.formats.encoding import Encoding
from tests.pools import Population

POOL = Population(member_count=6, class_count=3).draw_pool(600)
ENSEMBLE = build_ensemble(POOL, Selection())


def render_thumbnails(directory, kind, frames, side=8, pool=POOL, ensemble=ENSEMBLE):
    """Return the label error thumbnails, examples and stacks. The dataset reverses the pool's order."""
    distinct_stacks = np.random.default_rng(0).integers(256, size=(7, frames, side, side), dtype=np.uint8)
    ids = list(pool.samples[::-1])
    stacks = distinct_stacks[np.arange(len(pool.samples)) % 7]
    encoding = Encoding(channels=frames, bits=8, kind=kind)
    dataset = Dataset(
        ids, [], list(pool.classes), None, ids, {Shape(side, "pad"): stacks}, encoding, sizes=[(side, side)]
    )
    write_thumbnails(directory, dataset, pool, ensemble, [])
    by_role = {
        role: [thumbnail for thumbnail in read_thumbnail_table(directory) if thumbnail.role == role]
        for role in ("suspect", "example")
    }
    return by_role["suspect"], by_role["example"], dict(zip(ids, stacks, strict=True))


def decode_png(thumbnail):
    return np.asarray(Image.open(io.BytesIO(thumbnail.image)))


def test_a_thumbnail_has_the_pixels_of_its_sample(tmp_path):
    label_errors, examples, stacks = render_thumbnails(tmp_path, "image", 3)
    assert [thumbnail.subject for thumbnail in examples] == ["rgb"]
    for thumbnail in label_errors + examples:
        assert np.array_equal(decode_png(thumbnail), stacks[thumbnail.sample].transpose(1, 2, 0))


def test_a_subset_of_samples_covers_the_label_errors_of_another_selection(tmp_path):
    stored = {thumbnail.sample for thumbnail in render_thumbnails(tmp_path, "image", 3)[0]}
    assert len(stored) < 200
    for ensemble in ENSEMBLE, build_ensemble(POOL, Selection(max_members=2)):
        probabilities = predict_out_of_fold(POOL, ensemble.members, ensemble.calibration)
        shown = {error.sample for error in find_label_errors(POOL, probabilities)[:GALLERY_SIZE]}
        assert shown
        assert shown <= stored


@pytest.mark.parametrize(("kind", "frames"), [("lights", 16), ("channels", 1), ("channels", 2)])
def test_a_stack_is_rendered_in_every_applicable_colorization(tmp_path, kind, frames):
    _, examples, stacks = render_thumbnails(tmp_path, kind, frames)
    shown = {thumbnail.subject: decode_png(thumbnail) for thumbnail in examples}
    assert shown.keys() == COLORIZATIONS.keys() - {"rgb", "stain_separation"}
    stack = stacks[examples[0].sample]
    assert np.array_equal(shown["percentile"][..., 1], np.sort(stack, 0)[(frames - 1) // 2])


def test_channels_are_tiled(tmp_path):
    _, examples, stacks = render_thumbnails(tmp_path, "channels", 5)
    (tiled,) = (decode_png(thumbnail) for thumbnail in examples if thumbnail.subject == "channels")
    assert tiled.shape == (17, 26)
    assert np.array_equal(tiled[9:, 9:17], stacks[examples[0].sample][4])


def test_large_images_are_downscaled_and_pool_colorizations_are_added(tmp_path):
    pool = POOL.take_subset(np.arange(1), np.arange(10))
    pool = replace(pool, members=("luma-resnet18-128px-0a1b2c3d-s0-ridge",))
    label_errors, examples, _ = render_thumbnails(
        tmp_path, "image", 3, 128, pool, build_ensemble(pool, Selection())
    )
    assert decode_png(label_errors[0]).shape == (96, 96, 3)
    assert {thumbnail.subject for thumbnail in examples} == {"luma", "rgb"}
