import csv

from hypothesis import given
from hypothesis import strategies as st

from tasks.io.tables import read_table

CELLS = st.text('aNA07é,;|"\n .', min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_any_text_round_trips_with_any_separator(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "table.csv"
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("sample", "p_Class"), *rows])
    columns = read_table(path, ["sample"]).columns
    assert list(columns) == ["sample", "p_Class"]
    assert list(zip(*columns.values(), strict=True)) == rows


def test_decimal_commas_are_not_separators(tmp_path):
    (tmp_path / "t.csv").write_text("sample;p_a;p_b\nx;0,25;0,75\ny;0,5;0,5\n")
    assert read_table(tmp_path / "t.csv").columns["p_b"] == ["0,75", "0,5"]


def test_line_numbers_refer_to_the_file(tmp_path):
    (tmp_path / "t.csv").write_text('Title\n\nx,y\n"two\nlines",1\n\nlast,2\n')
    table = read_table(tmp_path / "t.csv")
    assert (table.title_line_numbers, table.line_numbers) == ([1], [4, 7])
