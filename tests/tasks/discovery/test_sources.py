import pytest

from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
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


@pytest.mark.parametrize(
    ("header", "get_cells", "column"),
    [
        ("patient_id,slide_no", lambda n: (f"P{n // 4}", n % 5), 0),
        ("Well,Subject", lambda n: (n % 5, f"P{n // 3}"), 1),
        ("patient,plate", lambda n: (f"P{n // 2}", n // 4), 1),
        ("Metadata_Plate,Metadata_Well", lambda n: ("plate1", f"B{n // 3}"), 1),
    ],
)
def test_the_source_that_contains_the_others_gives_the_groups(tmp_path, header, get_cells, column):
    rows = [list(map(str, get_cells(index))) for index in range(24)]
    assert load_sheet(tmp_path, header, list(map(",".join, rows))) == [row[column] for row in rows]


@pytest.mark.parametrize(("placeholder", "count"), [("Anonymous", 6), ("N/A", 6), ("12345", 14)])
def test_a_placeholder_is_no_group(tmp_path, placeholder, count):
    cells = [placeholder if index < count else f"P{index // 2}" for index in range(24)]
    assert load_sheet(tmp_path, "patient", cells) == NAMES[:count] + cells[count:]


def test_test_data_has_the_group_column_of_the_training_data_however_few_its_groups(tmp_path):
    load_sheet(tmp_path, "patient", [f"P{index // 3}" for index in range(24)])
    training = load_data(tmp_path / "sheet.csv")
    (tmp_path / "test.csv").write_text("image,label,patient\n0.png,c0,P7\n")
    manifest = list_samples(
        tmp_path / "test.csv", Layout(), encoding=training.encoding, training=training.description
    )
    assert manifest.samples[0].group == "P7"
