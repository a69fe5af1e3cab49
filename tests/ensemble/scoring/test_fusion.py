import numpy as np
import pytest

from ensemble.artifacts.schema import Member
from ensemble.scoring.fusion import fuse_logits


def test_fusion_of_a_worked_example():
    members = [Member(name="a", weight=0.75, temperature=2), Member(name="b", weight=0.25, temperature=1)]
    logits = np.log([[[16.0, 1.0]], [[2.0, 3.0]]])  # (0.8, 0.2) and (0.4, 0.6) after their temperatures
    assert fuse_logits(members, logits)[0] == pytest.approx([0.7, 0.3])
    assert fuse_logits(members, logits, calibration=2)[0] == pytest.approx([49 / 58, 9 / 58])


def test_extreme_logits_and_exponents_give_probabilities():
    member = Member(name="a", weight=1, temperature=1e-3)
    probabilities = fuse_logits([member], np.array([[[3e38, -3e38], [0, 0]]], np.float32), calibration=5000)
    assert probabilities == pytest.approx(np.array([[1, 0], [0.5, 0.5]]))
