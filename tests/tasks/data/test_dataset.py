import numpy as np
import pytest

from tasks.data import dataset as dataset_module
from tasks.data.dataset import load_dataset, read_stack
from tasks.data.description import format_dataset, list_overlap_notes
from tasks.data.resize import Shape
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
from tasks.formats.encoding import Encoding
from tasks.runtime.errors import InputError
from tests.tasks.image_files import (
    IMAGE_SIZE,
    NATIVE_SHAPE,
    get_sorted_samples,
    load_data,
    make_noise,
    write_image,
    write_noise_images,
)


def make_uint16_stack(seed, frame_count=3):
    return make_noise(seed, frame_count, IMAGE_SIZE, IMAGE_SIZE, dtype=np.uint16, max_value=300 * (seed + 1))


@pytest.fixture
def stack_directory(tmp_path):
    for seed in range(6):
        write_image(tmp_path / "stacks" / "ab"[seed % 2] / f"{seed}.tif", make_uint16_stack(seed))
    return tmp_path / "stacks"


def test_one_error_lists_a_truncated_an_empty_and_a_short_file(stack_directory):
    (stack_directory / "a/0.tif").write_bytes((stack_directory / "a/0.tif").read_bytes()[:400])
    (stack_directory / "b/1.tif").write_bytes(b"")
    write_image(stack_directory / "a/2.tif", make_uint16_stack(2, frame_count=2))
    with pytest.raises(InputError, match="3 problems") as error:
        load_data(stack_directory)
    for expected_text in [
        "0.tif cannot be read",
        "1.tif is empty",
        "2.tif has 2 frames of 16 bits; the most common format",
    ]:
        assert expected_text in str(error.value)


def test_grey_and_color_images_can_be_mixed(tmp_path):
    write_image(tmp_path / "a/grey.png", grey := make_noise(0))
    write_image(tmp_path / "b/colour.png", color := make_noise(1, IMAGE_SIZE, IMAGE_SIZE, 3))
    dataset = load_data(tmp_path)
    assert get_sorted_samples(dataset) == [
        ("a", [grey.tolist()] * 3),
        ("b", color.transpose(2, 0, 1).tolist()),
    ]
    assert dataset.encoding == Encoding(channels=3, bits=8, kind="image")


@pytest.mark.parametrize(
    ("values", "expected_text"),
    [(make_noise(0, dtype=np.uint16), "one picture of 16 bits"), (make_noise(0, 3, 8, 8), "3 frames")],
)
def test_other_bit_depths_and_stacks_cannot_be_mixed_with_single_images(tmp_path, values, expected_text):
    write_image(write_noise_images(tmp_path, ["a/1.png", "b/2.png"]) / "b/mismatch.tif", values)
    with pytest.raises(InputError, match=f"mismatch.tif has {expected_text}"):
        load_data(tmp_path)


def test_frames_of_one_sample_must_have_one_size(tmp_path):
    write_image(
        write_noise_images(tmp_path, ["a/p/1.png", "a/p/2.png", "b/q/1.png"]) / "b/q/2.png",
        make_noise(0, 5, 9),
    )
    with pytest.raises(InputError, match=r"2\.png is 9 × 5 px of 8 bits, but 1\.png"):
        load_data(tmp_path)


def test_order_and_scale_are_independent_of_names_labels_or_shapes(stack_directory, tmp_path):
    for seed in range(6):
        write_image(tmp_path / "renamed" / "yyzzzz"[seed] / f"{9 - seed}.tif", make_uint16_stack(seed))
    original = load_data(stack_directory)
    renamed = load_dataset(list_samples(tmp_path / "renamed", Layout()), [Shape(3, "squash"), NATIVE_SHAPE])
    np.testing.assert_array_equal(original.stacks[NATIVE_SHAPE], renamed.stacks[NATIVE_SHAPE])
    assert original.encoding == renamed.encoding
    assert renamed.stacks[Shape(3, "squash")].shape == (6, 3, 3, 3)


def test_chunks_keep_their_order_and_use_the_reference_encoding(stack_directory):
    reference_encoding = Encoding(channels=3, bits=16, kind="channels", low=(0, 0, 0), high=(5, 5, 5))
    chunks = [
        load_dataset(chunk, [NATIVE_SHAPE], reference_encoding)
        for chunk in list_samples(stack_directory, Layout()).iter_chunks(4)
    ]
    loaded_stacks = np.concatenate([chunk.stacks[NATIVE_SHAPE] for chunk in chunks])
    np.testing.assert_array_equal(loaded_stacks, [make_uint16_stack(seed) for seed in (0, 2, 4, 1, 3, 5)])
    assert chunks[1].encoding == reference_encoding
    assert "clipped" in format_dataset(chunks[1])


@pytest.mark.parametrize(
    ("channels", "bits", "kind"), [(4, 16, "channels"), (3, 8, "channels"), (3, 16, "image")]
)
def test_format_other_than_the_reference_encoding_is_rejected(stack_directory, channels, bits, kind):
    with pytest.raises(InputError, match="has 3 frames of 16 bits; the run was trained on"):
        load_dataset(
            list_samples(stack_directory, Layout()), [], Encoding(channels=channels, bits=bits, kind=kind)
        )


def test_duplicates_across_formats_report_conflicting_labels(tmp_path):
    write_image(
        write_noise_images(tmp_path, ["a/1.png", "b/2.png"]) / "b/copy.bmp", np.dstack([make_noise(0)] * 3)
    )
    assert "conflicting labels (1 set): a/1.png (a) = b/copy.bmp (b)" in format_dataset(load_data(tmp_path))


def test_images_and_groups_shared_with_the_test_split_are_reported(tmp_path):
    train = load_data(write_noise_images(tmp_path / "one", ["a/P1.png", "b/P2.png"]), groups=r"P\d")
    write_image(write_noise_images(tmp_path / "two", ["a/P3.png"]) / "b/P2.png", make_noise(7))
    image_note, group_note = list_overlap_notes(train, load_data(tmp_path / "two", groups=r"P\d"))
    assert image_note.endswith(": a/P3.png = a/P1.png.")
    assert group_note.endswith(": P2.")


def test_rare_classes_are_reported(tmp_path):
    write_noise_images(tmp_path, ["a/P1_1.png", "a/P1_2.png", "b/P2_1.png", "b/P3_1.png"])
    text = format_dataset(load_data(tmp_path, groups=r"P\d"))
    assert "a single group: a." in text
    assert "few groups: b (2)." in text


def test_blank_image_is_reported(tmp_path):
    write_image(write_noise_images(tmp_path, ["a/1.png"]) / "b/black.png", 0 * make_noise(0))
    assert "(all pixels are equal): b/black.png" in format_dataset(load_data(tmp_path))


def test_too_many_classes_are_rejected(stack_directory, monkeypatch):
    write_image(stack_directory / "c/6.tif", make_uint16_stack(6))
    monkeypatch.setattr(dataset_module, "MAX_CLASSES", 2)
    with pytest.raises(InputError, match="3 classes; the limit is 2"):
        load_data(stack_directory)


def test_one_stack_is_read_at_full_size_in_natural_order(tmp_path):
    pixels, encoding = read_stack(write_noise_images(tmp_path, ["l_1.png", "l_2.png", "l_10.png"]))
    np.testing.assert_array_equal(pixels, [make_noise(0), make_noise(1), make_noise(2)])
    assert encoding == Encoding(channels=3, bits=8, kind="lights")


def test_dim_sixteen_bit_cells_fill_the_range_with_hardly_any_clipping(real_data):
    shape = Shape(40, "pad")
    dataset = load_dataset(list_samples(real_data / "jurkat/test", Layout()), [shape])
    scaled = dataset.encoding.scale_pixels(dataset.stacks[shape])
    assert (scaled.max(axis=(0, 2, 3)) > 250).all()
    assert (scaled == 255).mean() < 1e-3
