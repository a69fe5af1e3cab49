import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import softmax

from ensemble.pool.readers import read_pool
from tasks.runtime.errors import InputError

SAMPLES = [
    {"sample": "z.png", "label": "cat", "fold": 2, "group": None},
    {"sample": "y.png", "label": "dog", "fold": 2, "group": None},
    {"sample": "x.png", "label": "dog", "fold": 10, "group": None},
]
CSV = "member,sample,label,p_cat,p_dog\na,007,cat,0.75,0.25\na,7,dog,0,1\n"


def make_rows(*members):
    return [
        {"member": member, **sample, "logits": [float(ord(member)), float(index)]}
        for member in members
        for index, sample in enumerate(SAMPLES)
    ]


def write_rows(path, rows, classes=("cat", "dog")):
    path.parent.mkdir(exist_ok=True)
    metadata = {"classes": json.dumps(classes)} if classes else None
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), path)
    return path


def write_run(directory, rows):
    (directory / "run.json").write_text("{}")
    write_rows(directory / "samples.parquet", SAMPLES)
    for index, row in enumerate(rows):
        write_rows(directory / "logits" / f"{index}.parquet", [row])
    return directory


def test_rows_in_any_order_give_one_pool(tmp_path):
    rows = make_rows("b", "a")
    pool = read_pool(write_rows(tmp_path / "pool.parquet", [rows[index] for index in (4, 0, 5, 2, 3, 1)]))
    assert (pool.members, pool.samples) == (("a", "b"), ("x.png", "y.png", "z.png"))
    assert pool.logits.tolist() == [[[97, 2], [97, 1], [97, 0]], [[98, 2], [98, 1], [98, 0]]]
    assert (pool.labels.tolist(), pool.folds.tolist(), pool.groups) == ([1, 1, 0], [10, 2, 2], None)


def test_files_of_a_directory_may_differ_in_class_order(tmp_path):
    write_rows(tmp_path / "a.parquet", make_rows("a"))
    write_rows(tmp_path / "b.parquet", make_rows("b"), classes=("dog", "cat"))
    assert read_pool(tmp_path).logits[:, 0].tolist() == [[97, 2], [2, 98]]


def test_numeric_names_are_read_as_text(tmp_path):
    rows = [{"member": 1, "sample": n, "label": n, "group": 5 - n, "logits": [0, n]} for n in (0, 1)]
    pool = read_pool(write_rows(tmp_path / "pool.parquet", rows, classes=(1, 0)))
    assert (pool.classes, pool.labels.tolist(), pool.groups.tolist()) == (("1", "0"), [1, 0], [1, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sample": "z.png"}, "appears more than once"),
        ({"logits": [np.nan, 0.0]}, "NaN"),
        ({"logits": [None, 0.0]}, "NaN"),
        ({"logits": [np.inf, 0.0]}, "infinite"),
        ({"logits": [0.0]}, "one logit for each of the 2 classes"),
        ({"logits": None}, "one logit for each"),
        ({"label": "cat"}, "label 'cat', where member 'a' has 'dog'"),
        ({"label": None}, "has no label"),
        ({"fold": 3}, "fold '3', where member 'a' has '10'"),
        ({"group": "p"}, "group 'p'"),
    ],
)
def test_a_bad_row_is_an_error_that_names_its_member(tmp_path, change, message):
    rows = make_rows("a", "b", "c")
    rows[-1] |= change
    with pytest.raises(InputError, match=f"member 'c', sample '..png' .*{message}"):
        read_pool(write_rows(tmp_path / "pool.parquet", rows))


@pytest.mark.parametrize(
    ("rows", "classes", "message"),
    [
        (make_rows("a", "b")[:-1], ("cat", "dog"), "member 'b' is missing 1 of 3 samples, such as 'x.png'"),
        (make_rows("a"), ("cat", "cow"), "label 'dog', which is none of"),
        (make_rows("a"), ("cat", "cat"), "unique names"),
        (make_rows("a"), None, "schema metadata 'classes'"),
        (SAMPLES, ("cat", "dog"), "no column 'member'"),
        (
            [row | {"logits": "high"} for row in make_rows("a")],
            ("cat", "dog"),
            "cannot be read as Parquet logits",
        ),
    ],
)
def test_an_incomplete_pool_is_refused(tmp_path, rows, classes, message):
    with pytest.raises(InputError, match=message):
        read_pool(write_rows(tmp_path / "pool.parquet", rows, classes))


def test_a_run_keeps_its_sample_order_and_leaves_out_unfinished_members(tmp_path):
    pool = read_pool(write_run(tmp_path, make_rows("b", "a")[:-1]))
    assert (pool.members, pool.samples) == (("b",), ("z.png", "y.png", "x.png"))
    assert pool.logits.tolist() == [[[98, 0], [98, 1], [98, 2]]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (make_rows("a")[1:], "member 'a' is missing 1 of 3"),
        (make_rows("a")[:2], "no member with every fold done"),
        ([row | {"label": "cat"} for row in make_rows("a")], "where samples.parquet has 'dog'"),
        ([], "no Parquet files"),
    ],
)
def test_a_damaged_or_empty_run_is_refused(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        read_pool(write_run(tmp_path, rows))


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace(",", ";").replace(".", ","),
        CSV.replace("0.75", "75%").replace("member", "Member"),
    ],
)
def test_a_csv_gives_finite_logits_of_its_probabilities(tmp_path, text):
    (tmp_path / "pool.csv").write_text(text)
    pool = read_pool(tmp_path / "pool.csv")
    assert (pool.samples, pool.classes, pool.folds) == (("007", "7"), ("cat", "dog"), None)
    assert np.isfinite(pool.logits).all()
    assert softmax(pool.logits[0], axis=1) == pytest.approx(np.array([[0.75, 0.25], [0, 1]]), abs=1e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.75", "NaN", "member 'a', sample '007' has 'NaN' as p_cat on line 2"),
        ("0.75", "75", "not a probability"),
        ("0.75", "0.25", "do not add up to 1"),
        ("member", "model", "one column named 'member'"),
        ("p_dog", "dog", "one p_<class> column for each class"),
        (CSV.partition("\n")[2], "", "no rows"),
    ],
)
def test_a_bad_csv_is_refused(tmp_path, old, new, message):
    (tmp_path / "pool.csv").write_text(CSV.replace(old, new))
    with pytest.raises(InputError, match=message):
        read_pool(tmp_path / "pool.csv")
