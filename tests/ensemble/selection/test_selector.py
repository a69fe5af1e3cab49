from typing import get_args

import numpy as np
import pytest
from sklearn.metrics import f1_score, log_loss

from benchmarks.selection import METHODS, compute_held_out_scores
from ensemble.config import Method, MetricName, Selection
from ensemble.pool.readers import read_pool
from ensemble.scoring.fusion import fuse_logits
from ensemble.selection.selector import select_members
from tasks.runtime.errors import InputError
from tests.pools import Population, make_pool

POOL = Population(member_count=12, class_count=3).draw_pool(300)


def compute_macro_f1(members, pool=POOL):
    probabilities = fuse_logits(members, pool.get_member_logits(member.name for member in members))
    return f1_score(pool.labels, probabilities.argmax(axis=1), average="macro")


@pytest.mark.parametrize("max_members", [None, 2])
@pytest.mark.parametrize("seed", range(10))
def test_an_independent_member_is_selected_among_eleven_duplicates(seed, max_members):
    rng = np.random.default_rng(seed)
    labels = np.arange(600) % 3
    strong, independent = 2 * np.eye(3)[labels] + rng.normal(size=(2, 600, 3))
    pool = make_pool(np.array([*[strong] * 11, independent]), labels)
    weights = {
        member.name: member.weight for member in select_members(pool, Selection(max_members=max_members))
    }
    assert 0.25 <= weights["m11"] <= 0.75


def test_one_informative_member_outweighs_many_random_members():
    labels = np.arange(600) % 3
    logits = np.random.default_rng(0).normal(size=(20, 600, 3))
    logits[7] += 2 * np.eye(3)[labels]
    pool = make_pool(logits, labels)
    members = select_members(pool, Selection())
    assert members[0].name == "m07"
    assert compute_macro_f1(members, pool) >= compute_macro_f1(members[:1], pool) - 0.005


def test_a_few_strong_members_get_nearly_all_weight_among_many_weak_ones():
    labels = np.arange(600) % 3
    signals = np.repeat([1.5, 0.3], [3, 17])[:, None, None] * np.eye(3)[labels]
    noise = np.random.default_rng(0).normal(size=(21, 600, 3))
    members = select_members(make_pool(signals + noise[0] + 0.5 * noise[1:], labels), Selection())
    assert sum(member.weight for member in members if member.name < "m03") > 0.9


@pytest.mark.parametrize("method", get_args(Method))
@pytest.mark.parametrize("max_members", [1, 3])
def test_every_method_satisfies_max_members_with_weights_that_sum_to_one(method, max_members):
    members = select_members(POOL, Selection(method=method, max_members=max_members))
    assert len(members) <= max_members
    assert sum(member.weight for member in members) == pytest.approx(1)


def test_the_simple_baselines_keep_the_best_members_with_equal_weights():
    member_scores = np.array(
        [f1_score(POOL.labels, logits.argmax(axis=1), average="macro") for logits in POOL.logits]
    )
    for method, count in {"best_single": 1, "top_5": 5, "average_all": 12}.items():
        weights = {member.name: member.weight for member in select_members(POOL, Selection(method=method))}
        assert weights == {POOL.members[index]: 1 / count for index in np.argsort(-member_scores)[:count]}


def test_greedy_reaches_the_score_of_a_naive_forward_selection():
    all_members = [
        member.model_copy(update={"weight": 1})
        for member in select_members(POOL, Selection(method="average_all"))
    ]
    member_probabilities = [
        fuse_logits([member], POOL.get_member_logits([member.name])) for member in all_members
    ]
    total = 0
    best = 0
    for _ in range(25):
        scores = [
            f1_score(POOL.labels, (total + addition).argmax(axis=1), average="macro")
            for addition in member_probabilities
        ]
        total = total + member_probabilities[np.argmax(np.round(scores, 12))]
        best = max(best, *scores)
    assert compute_macro_f1(select_members(POOL, Selection(method="greedy"))) == pytest.approx(best)


def test_greedy_on_many_classes_and_several_tiles_reaches_the_score_of_a_naive_forward_selection():
    pool = Population(member_count=3, class_count=130).draw_pool(2100)
    all_members = select_members(pool, Selection(method="average_all"))
    member_probabilities = [
        fuse_logits([member], pool.get_member_logits([member.name])) for member in all_members
    ]
    total = 0
    best = 0
    for _ in range(25):
        scores = [
            f1_score(pool.labels, (total + addition).argmax(axis=1), average="macro")
            for addition in member_probabilities
        ]
        total = total + member_probabilities[np.argmax(np.round(scores, 12))]
        best = max(best, *scores)
    assert compute_macro_f1(select_members(pool, Selection(method="greedy")), pool) == pytest.approx(best)


def test_log_loss_is_minimised():
    all_members = select_members(POOL, Selection(method="average_all"))
    best = min(
        all_members,
        key=lambda member: log_loss(
            POOL.labels, fuse_logits([member], POOL.get_member_logits([member.name]))
        ),
    )
    assert select_members(POOL, Selection(method="best_single", metric="log_loss"))[0].name == best.name


@pytest.mark.parametrize("metric", get_args(MetricName))
def test_the_ensemble_outperforms_the_best_member_on_new_samples_for_every_metric(metric):
    test_pool = Population(member_count=12, class_count=3).draw_pool(3000, seed=1)
    ensemble, single = (
        select_members(POOL, Selection(method=name, metric=metric)) for name in ("diverse", "best_single")
    )
    assert compute_macro_f1(ensemble, test_pool) > compute_macro_f1(single, test_pool)


def test_an_unscored_class_does_not_affect_the_selection():
    labels = np.arange(90) % 3
    # The first member often confuses classes 1 and 2; the second rarely confuses classes 0 and 1.
    swapped = np.where((labels > 0) & (np.arange(90) < 45), 3 - labels, labels)
    pool = make_pool(np.eye(3)[[swapped, np.r_[1, labels[1:]]]], labels)
    assert select_members(pool, Selection(method="best_single"))[0].name == "m1"
    assert select_members(pool, Selection(method="best_single", unscored=("c1", "c2")))[0].name == "m0"


@pytest.mark.parametrize(
    ("unscored", "message"),
    [(("x",), "contains 'x', which is not a class"), (POOL.classes, "contains every class")],
)
def test_unscored_classes_must_exist_and_leave_one(unscored, message):
    with pytest.raises(InputError, match=message):
        select_members(POOL, Selection(unscored=unscored))


@pytest.mark.parametrize("name", ["malaria", "jurkat"])
def test_the_default_method_is_near_the_best_on_real_pools(real_data, name):
    pool = read_pool(real_data / "pools" / f"{name}.parquet")
    train_indices = np.flatnonzero([sample.startswith("train/") for sample in pool.samples])
    means = dict(
        zip(
            [*METHODS, "without Q"],
            compute_held_out_scores(pool.take_subset(rows=train_indices), 300).mean(axis=1),
            strict=True,
        )
    )
    assert means["diverse"] > max(means["greedy"], max(means.values()) - 0.4)


def test_weak_members_with_opposite_biases_are_averaged():
    def draw_biased_pool(seed):
        rng = np.random.default_rng(seed)
        labels = np.arange(700) % 7
        biases = 2 * np.random.default_rng(0).normal(size=(12, 1, 7))
        return make_pool(2 * np.eye(7)[labels] + biases + 0.7 * rng.normal(size=(12, 700, 7)), labels)

    diverse, greedy = (
        select_members(draw_biased_pool(1), Selection(method=name)) for name in ("diverse", "greedy")
    )
    assert (
        compute_macro_f1(diverse, draw_biased_pool(2)) > compute_macro_f1(greedy, draw_biased_pool(2)) - 0.01
    )
