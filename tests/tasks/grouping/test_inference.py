import io

import numpy as np
import pytest
from PIL import Image, ImageOps
from scipy.ndimage import gaussian_filter

from tasks.data.dataset import load_dataset
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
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
        lambda image: image.crop((3, 1, 46, 44)),
        lambda image: image.rotate(5, Image.Resampling.BILINEAR),
        lambda image: compress_image(image.transpose(Image.Transpose.TRANSVERSE)),
        lambda image: ImageOps.mirror(image).rotate(130, Image.Resampling.BILINEAR),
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


@pytest.mark.parametrize(
    "template",
    [
        "{label}/P{patient}_{index}.png",
        "{label}/img-{patient}-{index}.png",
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


@pytest.mark.parametrize(("prefix", "patient_effect"), [("patient", 0), ("P", 9)])
def test_sixteen_patients_are_groups_by_their_word_or_their_pixels(tmp_path, prefix, patient_effect):
    rng = np.random.default_rng(0)
    images, expected = {}, {}
    for patient in range(16):
        for index in range(6):
            name = f"{'ab'[patient < 7]}/{prefix}{patient:02}_{index}.png"
            images[name] = make_texture(rng, 60 + patient_effect * patient)
            expected[name] = patient
    assert get_partition(infer_groups_by_id(tmp_path, images)) == get_partition(expected)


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


@pytest.mark.parametrize(
    ("name_count", "class_count"), [(8, 2), (24, 12)], ids=["too few names", "too few names in a class"]
)
def test_names_of_settings_or_subclasses_are_not_groups(tmp_path, name_count, class_count):
    rng = np.random.default_rng(0)
    images = {
        f"c{kind % class_count}/kind{kind}_{index}.png": make_texture(rng, 50 + 160 * kind / name_count)
        for kind in range(name_count)
        for index in range(120 // name_count)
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


def test_patients_outrank_their_slides_although_only_the_slides_look_alike(tmp_path):
    rng = np.random.default_rng(0)
    images = {
        f"{'ab'[patient % 2]}/patient{patient:02}_slide{slide}_{index}.png": make_texture(rng, brightness)
        for patient in range(8)
        for slide, brightness in enumerate(rng.uniform(40, 210, 4))
        for index in range(4)
    }
    expected = {name: name.partition("_")[0] for name in images}
    assert get_partition(infer_groups_by_id(tmp_path, images)) == get_partition(expected)
