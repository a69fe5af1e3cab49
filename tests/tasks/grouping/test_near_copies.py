import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from benchmarks.grouping import draw_silhouette, draw_spot, encode_images, make_copy
from ensemble.artifacts.fingerprints import decode_descriptors
from tasks.data.synthetic import SPECIES, render_shell
from tasks.grouping.near_copies import find_near_copies


def draw_texture(rng, shape=(64, 64)):
    return Image.fromarray((128 + 150 * gaussian_filter(rng.normal(size=shape), 2)).astype(np.uint8))


def draw_noiseless_spot(rng):
    return draw_spot(rng).point(lambda value: max(0, value - 60))


def find_sets(images, queries=None):
    return find_near_copies(decode_descriptors(encode_images(images)), np.zeros(len(images), int), queries)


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
    assert len(set(find_sets([draw(rng) for _ in range(100)]))) == 100


def test_shells_of_one_shape_are_not_copies_but_their_copies_are():
    rng = np.random.default_rng(0)
    stacks = [render_shell(SPECIES[name], 64, rng) for name in ("rosette", "spiral_left") * 40]
    shells = [Image.fromarray(stack.mean(axis=0).round().astype(np.uint8)) for stack in stacks]
    sets = find_sets(shells + [shell.rotate(40, Image.Resampling.BILINEAR) for shell in shells[:20]])
    assert len(set(sets[:80])) == 80
    assert np.mean(sets[80:] == sets[:20]) >= 0.95


def test_spots_on_the_pattern_noise_of_one_sensor_are_not_copies():
    rng = np.random.default_rng(0)
    pattern = rng.integers(12, size=(64, 64), dtype=np.uint8)
    y, x = np.mgrid[:64, :64]
    centers = [(row, column) for row in range(18, 50, 7) for column in range(18, 50, 7)]
    spots = [200 * np.exp(-((y - row) ** 2 + (x - column) ** 2) / 12) for row, column in centers]
    images = [Image.fromarray(pattern + spot.astype(np.uint8)) for spot in spots]
    images += [draw_texture(rng) for _ in range(30)]  # Otherwise the spots would be a uniform class.
    assert len(set(find_sets(images))) == len(images)


def test_different_objects_on_one_background_are_not_copies_of_training_images_but_their_copies_are():
    rng = np.random.default_rng(0)
    backgrounds = [draw_texture(rng) for _ in range(4)]
    images = [background.copy() for background in backgrounds * 10]
    for image in images:
        image.paste(draw_texture(rng, (12, 12)), tuple(rng.integers(14, 38, 2)))
    sets = find_sets(images + [make_copy(image, rng) for image in images[:20]], queries=np.arange(20, 60))
    assert len(set(sets[:40])) == 40
    assert np.mean(sets[40:] == sets[:20]) >= 0.9


@pytest.mark.parametrize("rare_labels", [(1, 1, 1), (0, 1, 0)], ids=["two of three", "the only sample"])
def test_copies_in_a_rare_class_are_not_a_uniform_class(rare_labels):
    rng = np.random.default_rng(0)
    images = [draw_texture(rng) for _ in range(12)]
    descriptors = decode_descriptors(encode_images([*images, images[-1].rotate(90)]))
    assert list(find_near_copies(descriptors, np.array([0] * 10 + [*rare_labels]))) == [*range(12), 11]


def test_only_the_copies_of_the_queries_are_searched():
    rng = np.random.default_rng(0)
    originals = [draw_texture(rng) for _ in range(10)]
    sets = find_sets(originals + [make_copy(image, rng) for image in originals], queries=np.arange(15, 20))
    assert list(sets[10:] == sets[:10]) == [False] * 5 + [True] * 5


@pytest.mark.parametrize("texture_count", [0, 1, 2])
def test_blank_images_are_not_copies(texture_count):
    rng = np.random.default_rng(0)
    images = [Image.new("L", (1, 9))] * 3 + [draw_texture(rng) for _ in range(texture_count)]
    assert len(set(find_sets(images))) == len(images)
