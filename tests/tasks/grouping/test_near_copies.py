import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from benchmarks.grouping import draw_silhouette, draw_spot, encode_images, make_copy
from ensemble.artifacts.fingerprints import decode_descriptors
from tasks.grouping import proposals
from tasks.grouping.near_copies import find_near_copies


def draw_texture(rng, shape=(64, 64)):
    return Image.fromarray((128 + 150 * gaussian_filter(rng.normal(size=shape), 2)).astype(np.uint8))


def draw_noiseless_spot(rng):
    return draw_spot(rng).point(lambda value: max(0, value - 60))


def find_sets(images):
    return find_near_copies(decode_descriptors(encode_images(images)), np.zeros(len(images), int))


@pytest.mark.parametrize("copy_count", [1, 20, 50])
def test_any_number_of_changed_copies_forms_one_set_without_other_images(copy_count):
    rng = np.random.default_rng(0)
    originals = [draw_texture(rng, (64, 64 + 16 * (index % 3))) for index in range(30)]
    rows = np.arange(max(3, 30 // copy_count)).repeat(copy_count)
    sets = find_sets(originals + [make_copy(originals[row], rng) for row in rows])
    assert len(set(sets[:30])) == 30
    assert np.mean(sets[30:] == sets[rows]) >= 0.95


@pytest.mark.parametrize("draw", [draw_spot, draw_noiseless_spot, draw_silhouette])
def test_independent_sparse_frames_and_silhouettes_are_not_copies(draw):
    rng = np.random.default_rng(0)
    assert len(set(find_sets([draw(rng) for _ in range(200)]))) >= 0.99 * 200


def test_copies_are_found_among_a_part_of_the_candidates(monkeypatch):
    monkeypatch.setattr(proposals, "_QUERIES_PER_CELL", 8)
    monkeypatch.setattr(proposals, "_CANDIDATES_PER_CELL", 60)
    rng = np.random.default_rng(0)
    originals = [draw_texture(rng) for _ in range(100)]
    sets = find_sets(originals + [image.rotate(40, Image.Resampling.BILINEAR) for image in originals])
    assert len(set(sets[:100])) == 100
    assert np.mean(sets[:100] == sets[100:]) >= 0.97


@pytest.mark.parametrize("texture_count", [0, 1, 2])
def test_blank_images_are_not_copies(texture_count):
    rng = np.random.default_rng(0)
    images = [Image.new("L", (1, 9))] * 3 + [draw_texture(rng) for _ in range(texture_count)]
    assert len(set(find_sets(images))) == len(images)
