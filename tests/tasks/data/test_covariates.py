import numpy as np
import pytest

from tasks.data.covariates import check_columns, encode_covariates, fit_covariates
from tasks.runtime.errors import InputError

COLUMNS = {"Age": ["10", "30,0", "NA", ""], "region": ["Face", "arm", "face ", ""], "same": ["a"] * 4}


def test_numbers_are_standardized_and_missing_or_unknown_values_are_zero():
    covariates = fit_covariates(["age", "region"], COLUMNS)
    expected = [[-1, 1], [1, 0], [0, 1], [0, 0]]  # "arm" occurs once, so it is no level.
    np.testing.assert_array_equal(encode_covariates(covariates, COLUMNS), expected)
    new_columns = {"REGION": ["leg"], "age": ["25"]}
    np.testing.assert_array_equal(encode_covariates(covariates, new_columns), [[0.5, 0]])
    [note] = check_columns(covariates, new_columns)
    assert "region has no category leg" in note


@pytest.mark.parametrize(
    ("name", "columns", "message"),
    [
        ("sex", COLUMNS, "lacks the covariates sex. It has the columns Age, region, same"),
        ("sex", {}, "Give a sheet"),
        ("same", COLUMNS, "same value for every sample"),
        ("age", {"age": ["1", "2", "3", ">89"]}, "age holds numbers, but one cell is '>89'"),
    ],
)
def test_an_unusable_column_is_named(name, columns, message):
    with pytest.raises(InputError, match=message):
        fit_covariates([name], columns)


def test_a_minus_sign_is_a_category():
    assert fit_covariates(["er"], {"er": ["+", "-", "+", "-", ""]})[0].levels == ("+", "-")


def test_no_value_of_a_single_group_is_stored():
    groups = list("aabbcc")
    columns = {"name": ["Ann", "Ann", "Bo", "Bo", "Cy", "Cy"], "town": ["Ulm"] * 4 + ["Gap"] * 2}
    assert fit_covariates(["town"], columns, groups)[0].levels == ("ulm",)
    with pytest.raises(InputError, match="name is an identifier"):
        fit_covariates(["name"], columns, groups)


def test_a_comma_that_may_separate_thousands_is_refused_unless_another_cell_settles_it():
    with pytest.raises(InputError, match="'1,200', whose comma may mark decimals or thousands"):
        fit_covariates(["count"], {"count": ["950", "1,200", "800"]})
    [covariate] = fit_covariates(["dose"], {"dose": ["0,800", "1,200"]})
    assert covariate.mean == pytest.approx(1)
