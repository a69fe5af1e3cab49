import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import f1_score

from ensemble.scoring.metrics import METRICS
from ensemble.selection.selection_data import SelectionData, prune_classes


@pytest.mark.parametrize("chosen", [[], [0], [0, 1], [1, 1, 2]])
def test_pruned_and_tiled_scores_equal_scikit_learns_with_tied_classes(chosen):
    rng = np.random.default_rng(0)
    labels = np.arange(2100) % 130
    logits = rng.normal(size=(2100, 130)) + 2 * np.eye(130)[labels] + 0.2 * rng.normal(size=(3, 2100, 130))
    probabilities = np.round(256 * softmax(logits, axis=2)).astype(np.float32) / 256  # Sums are exact.
    total = probabilities[chosen].sum(axis=0)
    expected = [
        f1_score(labels, (total + addition).argmax(axis=1), average="macro") for addition in probabilities
    ]
    data = SelectionData(probabilities.mT, labels, METRICS["f1_macro"], np.ones(130, bool))
    pruned = prune_classes(data)
    assert pruned.probabilities.shape[1] < 33
    for variant in (data, pruned):
        assert variant.score_additions(variant.add_members(None, chosen), len(chosen)) == pytest.approx(
            expected
        )
