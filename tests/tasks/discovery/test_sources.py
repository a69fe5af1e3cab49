import pytest

from tests.tasks.image_files import load_data, write_noise_images

NAMES = [f"{index}.png" for index in range(24)]


def load_sheet(directory, header, cells, class_count=2, **layout):
    write_noise_images(directory, NAMES)
    rows = (f"{name},c{index % class_count},{cells[index]}" for index, name in enumerate(NAMES))
    (directory / "sheet.csv").write_text("\n".join([f"image,label,{header}", *rows]))
    dataset = load_data(directory / "sheet.csv", **layout)
    return dataset.groups and [dict(zip(dataset.ids, dataset.groups, strict=True))[name] for name in NAMES]


@pytest.mark.parametrize("header", ["Slide", "case_id", "Well", "Subject No", "PatientID", "lesion"])
def test_a_source_column_gives_the_groups_and_an_empty_cell_is_its_own(tmp_path, header):
    cells = ["", *(f"s{index // 3}" for index in range(1, 24))]
    assert load_sheet(tmp_path, header, cells) == ["0.png", *cells[1:]]
    assert load_sheet(tmp_path, header, cells, groups="none") is None


def test_a_column_that_spells_the_class_is_not_used(tmp_path):
    assert load_sheet(tmp_path, "well", [f"w{index % 6}" for index in range(24)], class_count=6) is None
