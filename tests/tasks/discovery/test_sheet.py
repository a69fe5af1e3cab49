import csv

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tasks.data.dataset import load_dataset
from tasks.data.description import format_dataset
from tasks.data.folds import assign_folds
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples
from tasks.runtime.errors import InputError
from tests.tasks.image_files import get_sorted_samples, load_data, make_noise, write_noise_images

FILES = ["img/007.bmp", "img/012.bmp", "img/130.bmp"]
LABELS = ["NA", "Zoë", "NA"]
EXPECTED = sorted((label, [make_noise(seed).tolist()] * 3) for seed, label in enumerate(LABELS))
CLEAN_SHEET = "path,label\nimg/007.bmp,NA\nimg/012.bmp,Zoë\nimg/130.bmp,NA\n"


def write_sheet(directory, text, name="labels.csv"):
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return directory / name


@pytest.fixture
def root(tmp_path):
    return write_noise_images(tmp_path, FILES)


EQUIVALENT_SHEETS = {
    "clean": CLEAN_SHEET,
    "semicolons": CLEAN_SHEET.replace(",", ";"),
    "tabs": CLEAN_SHEET.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN_SHEET.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN_SHEET.replace("\n", "\n,\n\n"),
    "title row": "Cores of 2017\n" + CLEAN_SHEET,
    "title as wide as the sheet": "Cores,2017\n" + CLEAN_SHEET,
    "title like a header": "Labels\n" + CLEAN_SHEET.replace("path,label", "Datei,Art"),
    "separator line": "sep=;\n" + CLEAN_SHEET.replace(",", ";"),
    "stray spaces": CLEAN_SHEET.replace(",", " , ").replace("\n", "\u00a0\n "),
    "header case": CLEAN_SHEET.replace("path,label", "File Name,CLASS"),
    "unknown label header": CLEAN_SHEET.replace("label", "Art"),
    "unknown path header": CLEAN_SHEET.replace("path", "Datei"),
    "pasted twice": CLEAN_SHEET + CLEAN_SHEET,
    "row numbers": ",path,label\n0,img/007.bmp,NA\n1,img/012.bmp,Zoë\n2,img/130.bmp,NA\n",
    "windows paths": CLEAN_SHEET.replace("img/", ".\\img\\"),
    "another machine": CLEAN_SHEET.replace("img/", "C:\\Users\\ann\\IMG\\"),
    "no directory": CLEAN_SHEET.replace("img/", ""),
    "no suffix": CLEAN_SHEET.replace(".bmp", ""),
    "suffix case": CLEAN_SHEET.replace(".bmp", ".BMP"),
    "no padding": "id,label\n7,NA\n12,Zoë\n130,NA\n",
    "no header": CLEAN_SHEET.partition("\n")[2],
    "no header, spaces": CLEAN_SHEET.partition("\n")[2].replace(",", "  "),
    "spaces": CLEAN_SHEET.replace(",", " "),
    "row of types": CLEAN_SHEET.replace("label\n", "label\n[t],[t]\n"),
    "row of type names": CLEAN_SHEET.replace("label\n", "label\nstring,categorical\n"),
    "one-hot": "id,NA,Zoë\n7,1,0\n12,0.0,1.0\n130,TRUE,\n",
    "directory column": "folder,file,label\n" + CLEAN_SHEET.partition("\n")[2].replace("/", ","),
    "decomposed accent": CLEAN_SHEET.replace("ë", "e\u0308"),
}


@pytest.mark.parametrize("case", EQUIVALENT_SHEETS)
def test_sheet_variants_load_the_same_samples(root, case):
    dataset = load_data(write_sheet(root, EQUIVALENT_SHEETS[case]))
    assert get_sorted_samples(dataset) == EXPECTED
    assert sorted(dataset.ids) == FILES


def test_a_workbook_may_have_a_title_numbers_for_ids_and_other_worksheets(root):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    for row in [
        ["Cores"],
        [],
        [None, "ID", "Label"],
        *([None, *cells] for cells in zip([7, 12, 130], LABELS, strict=True)),
    ]:
        (workbook["data"] if "data" in workbook else workbook.create_sheet("data")).append(row)
    workbook.save(root / "labels.xlsx")
    assert get_sorted_samples(load_data(root / "labels.xlsx")) == EXPECTED


def test_parquet_loads_the_same_samples_as_csv(root):
    pq.write_table(pa.table({"id": [7, 12, 130], "label": LABELS}), root / "labels.parquet")
    assert get_sorted_samples(load_data(root / "labels.parquet")) == EXPECTED


def test_files_that_left_the_directory_of_their_row_are_found_with_the_images_option(root):
    path = write_sheet(root, "folder,file,label\nold,007.bmp,NA\nold,012.bmp,Zoë\nold,130.bmp,NA\n")
    with pytest.raises(InputError, match=r"no image old/007\.bmp .* --images"):
        load_data(path)
    assert get_sorted_samples(load_data(path, images=root / "img")) == EXPECTED


def test_options_select_unrecognized_columns(root, tmp_path_factory):
    path = write_sheet(tmp_path_factory.mktemp("elsewhere"), "Nr,Art,Ort\n7,NA,x\n12,Zoë,y\n130,NA,x\n")
    dataset = load_data(path, images=root / "img", path_column="nr", label_column="Art", groups="ort")
    assert get_sorted_samples(dataset) == EXPECTED
    assert dict(zip(dataset.ids, dataset.groups, strict=True)) == {
        "007.bmp": "x",
        "012.bmp": "y",
        "130.bmp": "x",
    }


def test_ids_that_differ_only_in_padding_stay_distinct(tmp_path):
    write_noise_images(tmp_path, ["007.png", "07.png", "7.png"])
    dataset = load_data(write_sheet(tmp_path, "id,label\n007,a\n07,b\n7,c\n"))
    assert sorted(zip(dataset.labels, dataset.ids, strict=True)) == [
        ("a", "007.png"),
        ("b", "07.png"),
        ("c", "7.png"),
    ]
    assert get_sorted_samples(dataset) == [
        (label, [make_noise(seed).tolist()] * 3) for seed, label in enumerate("abc")
    ]


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        ("id,label\np,a\nq,b\n", {}),
        ("well,dapi,gfp,label\n1,p_1.png,p_2.png,a\n2,q_1.png,q_2.png,b\n", {}),
        ("gfp,dapi,label\np_2,p_1,a\nq_2,q_1,b\n", {"path_column": "dapi,gfp"}),
        ("id,label\np,a\nq,b\n", {"stack": "(.)_"}),
        ("file,label\np_1.png,a\np_2.png,a\nq_1.png,b\n", {"stack": "(.)_"}),
    ],
    ids=["directories", "one column per channel", "named columns", "stack names", "stack files"],
)
def test_row_may_refer_to_a_stack(tmp_path, text, layout):
    write_noise_images(tmp_path, ["p/p_1.png", "p/p_2.png", "q/q_1.png", "q/q_2.png"])
    frames = [make_noise(seed).tolist() for seed in range(4)]
    assert get_sorted_samples(load_data(write_sheet(tmp_path, text), **layout)) == [
        ("a", frames[:2]),
        ("b", frames[2:]),
    ]


def test_fold_and_split_columns_are_used(tmp_path):
    write_noise_images(tmp_path, [f"{index}.png" for index in range(4)])
    path = write_sheet(tmp_path, "id,label,Fold,split\n0,a,10,train\n1,b,2,train\n2,a,2,val\n3,b,,Test\n")
    manifest = list_samples(path, Layout())
    dataset = load_dataset(manifest, [])
    assert dict(zip(dataset.ids, assign_folds(dataset, 5, 0), strict=True)) == {
        "0.png": 1,
        "1.png": 0,
        "2.png": 0,
    }
    assert [sample.id for sample in manifest.test.samples] == ["3.png"]


def test_skipped_images_and_rows_are_reported(root):
    text = format_dataset(load_data(write_sheet(root, "Title\nid,label\n7,a\n12,b\n12,b\n")))
    for expected_text in [
        "(not in the used rows of a sheet)",
        "130.bmp",
        "(above the header)",
        "labels.csv, line 5",
    ]:
        assert expected_text in text


def test_prediction_needs_no_labels(root):
    manifest = list_samples(write_sheet(root, "id\n130\n7\n"), Layout(label_column="kind"), labelled=False)
    assert [(sample.id, sample.label) for sample in manifest.samples] == [(FILES[2], None), (FILES[0], None)]


INVALID_SHEETS = {
    "empty": ("", "is empty"),
    "only a header": ("path,label\n", "no rows"),
    "no header": (
        "007.bmp,0,0\n012.bmp,1,0\n",
        "among 'column 1', 'column 2', 'column 3'. Name it with --label-column",
    ),
    "no header and no suffix": ("7,a\n12,b\n", "If the header is missing.*path,label"),
    "two ones": ("id,a,b\n7,1,1\n12,0,1\n", "line 2: the sample has several labels: a, b"),
    "list of labels": ("id,label\n7,a|b\n12,a\n130,b\n", r"several labels: 'a\|b'"),
    "labels in two orders": ('id,label\n7,"a, b"\n12,"b, a"\n', "several labels"),
    "labels separated by spaces": ("id,label\n7,a b\n12,a\n130,b\n", "several labels"),
    "JSON list": ("id\tlabel\n7\t['a', 'b']\n12\t['a']\n", "several labels"),
    "windows-1252": (CLEAN_SHEET.encode("cp1252"), "CSV UTF-8"),
    "utf-16": (CLEAN_SHEET.encode("utf-16"), "CSV UTF-8"),
    "open quote": (CLEAN_SHEET.replace("Zoë", '"Zoë'), "line 3.*quotes"),
    "unquoted comma": (CLEAN_SHEET.replace("Zoë", "Zoë, juvenile"), "line 3 has 3 cells"),
    "missing files": (
        CLEAN_SHEET + "8.bmp,NA\n9.bmp,NA\n",
        r"(?s)line 5: no image 8\.bmp.*line 6: no image 9\.bmp",
    ),
    "wrong directory": (CLEAN_SHEET.replace("img/007", "old/007"), "no image old/007.bmp"),
    "wrong suffix": (CLEAN_SHEET.replace("007.bmp", "007.png"), "no image img/007.png"),
    "two labels for a file": (CLEAN_SHEET + "img/007.bmp,Zoë\n", "line 5: img/007.bmp is also on line 2"),
    "two ids for a file": ("id,label\n007,a\n7,a\n12,b\n", "007 and 7 both resolve to"),
    "labels differ in case": (
        CLEAN_SHEET.replace("130.bmp,NA", "130.bmp,zoë"),
        "labels that differ only in case.*: 'Zoë', 'zoë'",
    ),
    "invisible character": (CLEAN_SHEET.replace("130.bmp,NA", "130.bmp,NA\0"), r"'NA', 'NA\\x00'"),
    "two label columns": ("id,label,class\n7,a,b\n", "several columns of labels.*--label-column"),
    "repeated header": ("id,label,label\n7,a,b\n", "2 columns named 'label'"),
    "unknown label column": ("id,x,y\n7,a,b\n", "no recognized column of labels.*--label-column"),
    "unknown path column": ("x,label\n7,a\n", "no recognized column of files.*--path-column"),
    "image and mask": ("image,mask,label\n007.bmp,012.bmp,a\n", "several columns of files.*--path-column"),
    "group across folds": (
        "id,label,group,fold\n7,a,p,0\n12,b,p,1\n",
        "in the same group, but .* puts them",
    ),
    "fold spelled twice": ("id,label,fold\n7,a,1\n12,b,1.0\n", r"folds that differ only in .*: '1', '1\.0'"),
    "one fold": ("id,label,fold\n7,a,0\n12,b,0\n", "every sample in fold 0"),
    "microscope file": (CLEAN_SHEET + "cell.oib,NA\n", "bfconvert"),
}


@pytest.mark.parametrize("case", INVALID_SHEETS)
def test_invalid_or_ambiguous_sheet_error_states_the_cause(root, case):
    text, message = INVALID_SHEETS[case]
    with pytest.raises(InputError, match=message):
        load_data(write_sheet(root, text))


def test_id_that_matches_two_files_is_rejected(root):
    write_noise_images(root, ["img/07.bmp"])
    with pytest.raises(InputError, match=r"7 could be img/007\.bmp, img/07\.bmp"):
        load_data(write_sheet(root, EQUIVALENT_SHEETS["no padding"]))


@pytest.mark.parametrize("name", ["labels.xlsx", "labels.parquet"])
def test_content_that_does_not_match_the_suffix_is_rejected(root, name):
    with pytest.raises(InputError, match=f"{name} (cannot be read|is damaged)"):
        load_data(write_sheet(root, CLEAN_SHEET, name))


def test_long_cell_is_read_and_the_csv_limit_is_restored(root):
    limit = csv.field_size_limit()
    path = write_sheet(root, f"id,label,rle\n7,NA,{'1 ' * limit}\n12,Zoë,\n130,NA,\n")
    assert get_sorted_samples(load_data(path)) == EXPECTED
    assert csv.field_size_limit() == limit


def test_hidden_worksheet_is_ignored(root):
    workbook = openpyxl.Workbook()
    hidden = workbook.create_sheet("old")
    hidden.sheet_state = "hidden"
    for row in [["id", "label"], *zip([7, 12, 130], LABELS, strict=True)]:
        workbook.active.append(row)
    for row in [["id", "label", "group"], [7, "x", 1], [12, "y", 2]]:
        hidden.append(row)
    workbook.save(root / "labels.xlsx")
    assert get_sorted_samples(load_data(root / "labels.xlsx")) == EXPECTED


def test_directory_columns_distinguish_equal_file_names(tmp_path):
    write_noise_images(tmp_path, ["p/1.png", "p/2.png", "q/1.png", "q/2.png", "p/3.png"])
    text = (
        "FileName_A,PathName_A,FileName_B,PathName_B,label\n1.png,D:\\x\\p\\,2.png,p,a\n1.png,q,2.png,q,b\n"
    )
    frames = [make_noise(seed).tolist() for seed in range(4)]
    assert get_sorted_samples(load_data(write_sheet(tmp_path, text))) == [
        ("a", frames[:2]),
        ("b", frames[2:]),
    ]
    with pytest.raises(InputError, match=r"no image q/3\.png"):
        load_data(write_sheet(tmp_path, text + "3.png,q,2.png,q,b\n"))


def write_rows(directory, header, rows):
    write_noise_images(directory, [f"{index}.png" for index in range(len(rows))])
    lines = [f"id\t{header}", *(f"{index}\t{row}" for index, row in enumerate(rows))]
    return write_sheet(directory, "\n".join(lines))


@pytest.mark.parametrize("labels", [[index / 7 for index in range(6)], list(range(30, 42))])
def test_continuous_labels_are_rejected(tmp_path, labels):
    with pytest.raises(InputError, match=f"continuous values as labels: {len(labels)} distinct"):
        load_data(write_rows(tmp_path, "label", labels))


@pytest.mark.parametrize(
    "classes",
    [
        ["0.5", "1.5"],
        ["G1", "G1/S", "S"],
        ["a", "a+b", "b"],
        ["tench", "tench, juvenile"],
        ["A;x", "A;y", "B;z"],
    ],
)
def test_class_names_may_contain_numbers_and_separators(tmp_path, classes):
    assert load_data(write_rows(tmp_path, "label", classes * 3)).classes == classes


def test_indicator_columns_next_to_a_possible_label_must_be_selected(tmp_path):
    path = write_rows(tmp_path, "dx\tmale\tfemale", ["a\t1\t0", "b\t1\t0", "a\t0\t1", "b\t0\t1"])
    with pytest.raises(InputError, match="--label-column 'male,female'"):
        load_data(path)
    assert load_data(path, label_column="male,female").classes == ["female", "male"]


def test_lesion_column_defines_groups_unless_disabled(tmp_path):
    path = write_rows(tmp_path, "lesion_id\tlabel", [f"L{index // 2}\t{index // 6}" for index in range(12)])
    dataset = load_data(path)
    assert dict(zip(dataset.ids, dataset.groups, strict=True)) == {
        f"{n}.png": f"L{n // 2}" for n in range(12)
    }
    assert load_data(path, groups="").groups is None


def test_rows_of_excluded_files_are_skipped(root):
    dataset = load_data(write_sheet(root, EQUIVALENT_SHEETS["no padding"]), exclude="130.*")
    assert sorted(dataset.ids) == FILES[:2]
    assert dataset.skipped[f"{root / 'labels.csv'}, line 4"] == "matches --exclude"


def test_rows_without_a_label_are_skipped_and_counted(root):
    dataset = load_data(write_sheet(root, CLEAN_SHEET + "missing.bmp,\n"))
    assert get_sorted_samples(dataset) == EXPECTED
    assert dataset.skipped == {f"{root / 'labels.csv'}, line 5": "no label"}
