from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ensemble.scoring.diversity import compute_mean_q, compute_q_matrix


def compute_naive_q(first, second):
    counts = Counter(zip(first, second, strict=True))
    concordant = counts[1, 1] * counts[0, 0]
    discordant = counts[0, 1] * counts[1, 0]
    return (
        (concordant - discordant) / (concordant + discordant)
        if concordant + discordant
        else float(first == second)
    )


@given(arrays(bool, st.tuples(st.integers(1, 5), st.integers(1, 20)), fill=st.nothing()))
def test_q_equals_a_naive_loop(correct):
    rows = correct.tolist()
    assert compute_q_matrix(correct) == pytest.approx(
        np.array([[compute_naive_q(a, b) for b in rows] for a in rows])
    )


def test_a_perfect_member_has_q_of_one_with_itself_and_zero_with_others():
    assert compute_q_matrix(np.array([[1, 1, 1], [1, 0, 1], [0, 0, 0]], bool)).tolist() == np.eye(3).tolist()


def test_mean_q_is_over_distinct_pairs():
    correct = np.array([[1, 0], [1, 0], [0, 1]], bool)
    assert compute_mean_q(correct) == pytest.approx(-1 / 3)
    assert compute_mean_q(correct[:1]) is None
