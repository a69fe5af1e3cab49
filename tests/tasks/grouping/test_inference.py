import io

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from tasks.data.dataset import load_dataset
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
from tasks.grouping import near_copies
from tasks.grouping.inference import infer_groups


def make_texture(rng, brightness=128, size=48):
    values = gaussian_filter(rng.normal(size=(size, size)), 2)
    return Image.fromarray((brightness + 20 * values / values.std()).clip(0, 255).astype(np.uint8))


def compress_image(image):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=50)
    return Image.open(buffer)


def infer_groups_by_id(directory, images, use_names=True):
    for name, image in images.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(directory / name)
    dataset = load_dataset(list_samples(directory, Layout(subfolders="images")), [])
    groups = infer_groups(dataset, 5, use_metadata=use_names)[0].groups
    return groups and dict(zip(dataset.ids, groups, strict=True))


def get_partition(groups_by_id):
    return {
        frozenset(name for name in groups_by_id if groups_by_id[name] == group)
        for group in groups_by_id.values()
    }


@pytest.mark.parametrize(
    "transform",
    [
        compress_image,
        lambda image: image.resize((70, 60)),
        lambda image: image.point(lambda value: int(200 * (value / 255) ** 0.7)),
        lambda image: image.crop((1, 0, 47, 47)),
        *(lambda image, method=method: compress_image(image.transpose(method)) for method in Image.Transpose),
    ],
)
def test_a_near_copy_joins_its_original_whatever_its_label(tmp_path, transform):
    rng = np.random.default_rng(0)
    images = {f"{'ab'[index % 2]}/{index}.png": make_texture(rng) for index in range(40)}
    expected = {name: name for name in images}
    for index, name in enumerate(list(images)[:10]):
        images[f"a/{100 + index}.png"] = transform(images[name])
        expected[f"a/{100 + index}.png"] = name
    assert get_partition(infer_groups_by_id(tmp_path, images)) == get_partition(expected)


def test_copies_are_found_across_blocks(monkeypatch):
    monkeypatch.setattr(near_copies, "_MAX_BLOCK_SIZE", 100)
    rng = np.random.default_rng(0)
    originals = np.array([make_texture(rng, size=32) for _ in range(300)])[:, None]
    copies = np.rot90(originals, axes=(2, 3)) + rng.normal(0, 1, originals.shape)
    set_indices = near_copies.find_near_copies(
        near_copies.compute_descriptors(np.concatenate([originals, copies]))
    )
    assert len(set(set_indices[:300])) == 300
    assert np.mean(set_indices[:300] == set_indices[300:]) > 0.99


@pytest.mark.parametrize(
    "template",
    [
        "{label}/P{patient}_{index}.png",
        "{label}/scan-{patient}-{index}.png",
        "{label}/{patient}/x{index}.png",
    ],
)
@pytest.mark.parametrize("patient_effect", [0, 5])
def test_names_are_groups_only_if_their_samples_look_alike(tmp_path, template, patient_effect):
    rng = np.random.default_rng(0)
    images, expected = {}, {}
    for patient in range(30):
        for index in range(5):
            name = template.format(label="ab"[patient % 2], patient=patient, index=index)
            images[name] = make_texture(rng, 50 + patient_effect * patient)
            expected[name] = patient
    groups = infer_groups_by_id(tmp_path, images)
    assert (get_partition(groups) == get_partition(expected)) if patient_effect else groups is None
    assert infer_groups_by_id(tmp_path, {}, use_names=False) is None


def test_runs_of_file_numbers_join_an_exposure_that_is_no_near_copy(tmp_path):
    rng = np.random.default_rng(0)
    images, expected = {}, {}
    for specimen in range(30):
        pixels = np.array(make_texture(rng), float)
        for index, noise in enumerate([0, 0.05, 0.05, 1.5]):
            name = f"{'ab'[specimen % 2]}/{1000 * specimen + 10 * index}.png"
            images[name] = Image.fromarray(
                (pixels + noise * (np.array(make_texture(rng)) - 128.0)).clip(0, 255).astype(np.uint8)
            )
            expected[name] = specimen
    assert get_partition(infer_groups_by_id(tmp_path, images)) == get_partition(expected)
    assert len(get_partition(infer_groups_by_id(tmp_path, {}, use_names=False))) > 50


@pytest.mark.parametrize(("group_count", "expected_count"), [(20, 19), (2, 2)])
def test_a_near_copy_joins_declared_groups_unless_too_few_remain(tmp_path, group_count, expected_count):
    rng = np.random.default_rng(0)
    images = [make_texture(rng) for _ in range(40)]
    images[1] = images[0].transpose(Image.Transpose.ROTATE_90)
    for index, image in enumerate(images):
        (tmp_path / "ab"[index < 20]).mkdir(exist_ok=True)
        image.save(tmp_path / "ab"[index < 20] / f"g{index % group_count}-{index}.png")
    dataset, _ = infer_groups(
        load_dataset(list_samples(tmp_path, Layout(groups=r"g\d+")), []), 2, use_metadata=False
    )
    assert len(set(dataset.groups)) == expected_count
    assert ("the score may be too high" in dataset.notes[-1]) == (group_count == 2)


def test_names_of_classes_and_subclasses_are_not_groups(tmp_path):
    rng = np.random.default_rng(0)
    images = {
        f"c{kind // 2}/kind{kind}_{index}.png": make_texture(rng, 50 + 7 * kind)
        for kind in range(24)
        for index in range(5)
    }
    assert infer_groups_by_id(tmp_path, images) is None


@pytest.mark.parametrize("contrast", [0, 1])
def test_uniform_classes_are_not_near_copies(tmp_path, contrast):
    rng = np.random.default_rng(0)
    images = {}
    for label in range(6):
        template = np.array(make_texture(rng))
        for index in range(8):
            pixels = contrast * (template + rng.normal(0, 1, template.shape)) + 8 * label + index
            images[f"c{label}/{index}.png"] = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    assert infer_groups_by_id(tmp_path, images) is None
