import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from ensemble.scoring.calibration import fit_temperatures
from tests.pools import Population


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_temperatures_minimise_log_loss_at_any_scale(scale):
    pool = Population(member_count=3).draw_pool(1000)
    for logits, temperature in zip(
        pool.logits, fit_temperatures(scale * pool.logits.mT, pool.labels), strict=True
    ):
        optimum = minimize_scalar(
            lambda t, z=logits: -log_softmax(z / t, axis=1)[np.arange(1000), pool.labels].mean(),
            bounds=(0.05, 50),
        )
        assert temperature == pytest.approx(scale * optimum.x, rel=0.02)


@pytest.mark.parametrize("error_count", [0, 20, 80])
def test_hard_vote_confidence_equals_accuracy_and_is_below_one(error_count):
    labels = np.arange(200) % 3
    votes = 16 * np.eye(3)[(labels + (np.arange(200) < error_count)) % 3]
    confidence = softmax(votes / fit_temperatures(votes.T[None], labels), axis=1).max()
    assert confidence == pytest.approx(1 - error_count / 200, abs=0.005)
    assert confidence < 0.999


def test_constant_or_always_wrong_members_become_uniform():
    labels = np.arange(60) % 2
    logits = np.array([np.zeros((60, 2)), np.eye(2)[1 - labels]])
    temperatures = fit_temperatures(logits.mT, labels)
    assert (temperatures > 0).all()
    assert softmax(logits / temperatures[:, None, None], axis=2) == pytest.approx(0.5, abs=0.01)
