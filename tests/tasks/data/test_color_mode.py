import pytest

from tasks.data.color_mode import find_color_problems, fit_color_mode


@pytest.mark.parametrize(
    ("first_class", "second_class", "expected"),
    [
        (["color"] * 5, ["color"] * 5, "color"),
        (["grey"] * 5, ["grey"] * 5, "grey"),
        (["color"] * 5, [None] * 5, "color"),
        (["color"] * 199 + ["grey"], ["color"] * 5, "color"),
        (["color"] * 9 + ["grey"], ["color"] * 5, None),
        (["color"] * 999, ["grey"] * 2, None),
        ([None], [None], None),
    ],
)
def test_a_mode_counts_as_learned_if_it_is_common_in_any_class(first_class, second_class, expected):
    labels = ["a"] * len(first_class) + ["b"] * len(second_class)
    assert fit_color_mode(first_class + second_class, labels) == expected


@pytest.mark.parametrize(
    ("modes", "sample_count", "is_rejected"),
    [
        (["grey"], 1, True),
        ([None], 1, False),
        (["grey"] * 5 + ["color"] * 95, 100, False),
        (["grey"] * 6 + ["color"] * 94, 100, True),
        (["grey"] + [None] * 99, 100, True),
        (["grey"] * 5, 100, False),
        (["grey"] * 6, 100, True),
    ],
)
def test_more_than_one_mismatch_in_twenty_is_rejected(modes, sample_count, is_rejected):
    ids = list(map(str, range(sample_count)))
    assert bool(find_color_problems("color", modes, ids)) == is_rejected
    assert not find_color_problems(None, modes, ids)
