import numpy as np
import pytest

from ensemble.artifacts.guidance import Confounder, Guidance
from ensemble.config import Selection
from ensemble.pool.pool import Pool
from ensemble.report.next_steps import build_learning_curve_finding
from ensemble.report.results import Results
from ensemble.report.subgroups import build_subgroup_finding, list_covariate_warnings
from ensemble.selection.build import build_ensemble

ROWS = np.arange(120)
LABELS = ROWS % 3
COLUMNS = {
    "subcode": [f"D{row % 6}" for row in ROWS],
    "malignant": [str(label == 0) for label in LABELS],
    "site": [f"site{row // 60}" for row in ROWS],
    "region": [f"region{row % 2}" for row in ROWS],
    "age": list(map(str, ROWS)),
}
POOL = Pool(
    ("a-ridge",),
    tuple(map(str, ROWS)),
    ("a", "b", "c"),
    LABELS,
    np.eye(3, dtype=np.float32)[None, LABELS],
    folds=ROWS // 2 % 2,
    groups=ROWS // 2,
    columns=COLUMNS,
)


@pytest.fixture(scope="module")
def perfect_ensemble():
    return build_ensemble(POOL, Selection())


def test_covariates_that_refine_or_merge_the_classes_are_named():
    [warning] = list_covariate_warnings(POOL, tuple(COLUMNS))
    assert "follows subcode, malignant, which" in warning


@pytest.mark.parametrize(("column", "is_advised"), [("site", True), ("region", False)])
def test_a_confounder_is_advised_as_groups_only_if_it_keeps_the_groups_whole(
    perfect_ensemble, column, is_advised
):
    train = Results(list(POOL.samples), POOL.classes, LABELS, POOL.logits[0], LABELS, POOL.groups, COLUMNS)
    confounder = Confounder(column=column, unseen_score=0.5, control_score=0.9)
    guidance = Guidance(metric="f1_macro", confounders=(confounder,))
    [warning] = build_subgroup_finding({"train": train}, perfect_ensemble, guidance).warnings
    assert ("--groups" in warning) == is_advised


def test_a_rising_learning_curve_is_not_cited_against_more_labels(perfect_ensemble):
    guidance = Guidance(metric="f1_macro", learning_curve=((60, 0.6), (120, 0.7)))
    [advice] = build_learning_curve_finding(guidance, perfect_ensemble).advice
    assert advice == "More labels would probably add little: the estimate is perfect."
