"""The search's decisions on a simulated clock, and a real search."""

import json
from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import load_digits

from ensemble.pool.pool import Pool
from ensemble.pool.readers import read_pool
from search.config.settings import Settings
from search.jobs import Usage
from search.strategies.budget import compute_makespan
from search.strategies.default_space import resolve_search_space
from search.strategies.objective import compute_marginal_gain
from search.strategies.probe import Probe
from tasks.data.dataset import Dataset
from tasks.data.synthetic import SPECIES, render_shell
from tasks.formats.encoding import Encoding
from tests.replay import SimulatedExecutor, create_ridge_problem, replay_search


def simulate_search(path, budget, signal=lambda candidate: 1.5, wrap=lambda train: train, **settings):
    dataset, folds, train = create_ridge_problem(0, signal)
    return replay_search(
        path, dataset, folds, Settings(budget=budget, **settings), SimulatedExecutor(wrap(train))
    )


@pytest.mark.parametrize("seconds", [20, 100])
def test_a_search_fills_its_budget_and_never_exceeds_it(tmp_path, seconds):
    replay = simulate_search(tmp_path, f"{seconds}s")
    assert 0.5 * seconds < replay.seconds < seconds
    assert replay.attempts[0].candidate.recipe.frozen
    candidates = replay.run_directory.list_complete_candidates()
    assert len(candidates) > 1
    assert len(read_pool(tmp_path).members) == sum(len(candidate.members) for candidate in candidates)


def test_the_first_member_has_the_highest_resolution_that_its_time_allows(tmp_path):
    dataset, folds, train = create_ridge_problem(0, side=224)
    sizes = []
    for index, (budget, test) in enumerate([(60, dataset), (6.7, None), (6.7, dataset)]):
        path = tmp_path / str(index)
        replay = replay_search(
            path, dataset, folds, Settings(budget=f"{budget}s"), SimulatedExecutor(train), test
        )
        assert replay.attempts[0].candidate.backbone == "dinov2"
        assert replay.attempts[0].completed_at < budget
        sizes.append(replay.attempts[0].candidate.recipe.input_size)
    assert 224 == sizes[0] > sizes[1] > sizes[2]


@pytest.mark.parametrize(("recipe", "expected_count"), [({}, 1), ({"batch": 8}, 0)])
def test_a_long_search_trains_adapters_unless_the_user_has_a_recipe(tmp_path, recipe, expected_count):
    dataset, folds, train = create_ridge_problem(0, side=224)
    replay = replay_search(
        tmp_path, dataset, folds, Settings(budget="90s", recipe=recipe), SimulatedExecutor(train)
    )
    adapted = [attempt for attempt in replay.attempts if attempt.candidate.recipe.adapter_rank]
    assert len(adapted) == expected_count
    for attempt in adapted:
        assert attempt.completed_at < 90
        assert not attempt.is_adaptive
        assert attempt.candidate.recipe.epochs == 12  # 120 steps of 16 samples, from 160 samples.


def test_a_backbone_that_cannot_fit_is_neither_loaded_nor_timed(tmp_path):
    dataset, folds, train = create_ridge_problem(0, side=224)
    timed = []

    def probe(_, backbone, *__):
        timed.append(backbone)
        return Probe(8e-5, 1e-3, 20)

    executor = SimulatedExecutor(train)
    simulate_job = executor.simulate_job

    def simulate_slow_job(job, worker):
        result = simulate_job(job, worker)
        return (
            replace(result, usage=Usage(result.usage.seconds * 8e-5 / 3e-7))
            if result.features is not None
            else result
        )

    executor.simulate_job = simulate_slow_job
    replay = replay_search(tmp_path, dataset, folds, Settings(), executor, probe=probe)
    assert replay.seconds < 600
    assert set(timed) <= {attempt.candidate.backbone for attempt in replay.attempts} | {"statistics"}


def test_a_larger_budget_repeats_a_frozen_entry_at_a_higher_resolution(tmp_path):
    dataset, folds, train = create_ridge_problem(0, side=224)
    for budget in "6.7s", "40s":
        replay = replay_search(
            tmp_path, dataset, folds, Settings(budget=budget), SimulatedExecutor(train), dataset
        )
    first, second = (
        attempt.candidate.recipe for attempt in replay.attempts if attempt.portfolio_id == "dinov2"
    )
    assert first.input_size < second.input_size == 224


def test_the_same_budget_does_nothing_and_a_larger_one_continues(tmp_path):
    first = simulate_search(tmp_path, "40s").run_directory.list_complete_candidates()
    assert simulate_search(tmp_path, "40s").seconds == 0
    extended = simulate_search(tmp_path, "100s")
    assert 30 < extended.seconds < 60
    assert set(first) < set(extended.run_directory.list_complete_candidates())
    entry_ids = [attempt.portfolio_id for attempt in extended.attempts if attempt.portfolio_id is not None]
    assert len(entry_ids) == len(set(entry_ids))


def test_useless_candidates_stop_after_one_fold_and_optuna_learns_to_avoid_them(tmp_path):
    replay = simulate_search(
        tmp_path,
        "50s",
        lambda candidate: 1.5 * (not candidate.recipe.mirror),
        space={"epochs": [2, 2], "backbones": ["resnet18", "mobilenetv2"], "sizes": [32]},
    )
    proposed = [attempt for attempt in replay.attempts if attempt.is_adaptive and attempt.value is not None]
    mirrored = [attempt for attempt in proposed if attempt.parameters["mirror"]]
    assert 0 < len(mirrored) < 0.35 * len(proposed)
    assert {attempt.state for attempt in mirrored} == {"pruned"}
    assert not any(list(tmp_path.glob(f"*/{attempt.candidate.name}*")) for attempt in mirrored)
    steered = json.loads((tmp_path / "run.json").read_text())["steered"]
    assert {attempt.candidate.members["linear"] for attempt in proposed} <= set(steered)


def test_labels_do_not_influence_a_short_search(tmp_path):
    first, second = (
        simulate_search(tmp_path / str(signal), "40s", lambda _, signal=signal: signal) for signal in (0, 2)
    )
    assert any(attempt.portfolio_id is None for attempt in first.attempts)
    assert first.attempts == second.attempts
    assert first.run_directory.record.steered == ()


def test_a_candidate_that_fails_is_dropped_and_the_search_continues(tmp_path):
    def fail_dinov2(train):
        return lambda candidate, fold: (None, 1) if candidate.backbone == "dinov2" else train(candidate, fold)

    replay = simulate_search(tmp_path, "60s", wrap=fail_dinov2)
    assert "failed" in {attempt.state for attempt in replay.attempts}
    assert len(replay.run_directory.list_complete_candidates()) > 2
    assert replay.incomplete_work == []


def test_a_config_confines_the_search(tmp_path):
    space = {"backbones": ["resnet50"], "sizes": [48], "epochs": [2, 3], "turns": [2]}
    replay = simulate_search(tmp_path, "20s", space=space, recipe={"mirror": True})
    assert {(attempt.candidate.backbone, attempt.candidate.recipe.size) for attempt in replay.attempts} == {
        ("resnet50", 48)
    }
    tuned = [attempt.candidate.recipe for attempt in replay.attempts if not attempt.candidate.recipe.frozen]
    assert {(recipe.turns, recipe.mirror, 2 <= recipe.epochs <= 3) for recipe in tuned} == {(2, True, True)}


def test_an_independent_member_gains_more_than_a_better_near_copy():
    rng, labels = np.random.default_rng(0), np.arange(900) % 3
    first, independent = (1.5 * np.eye(3)[labels] + rng.normal(size=(2, 1, 900, 3))).astype(np.float32)
    pool = Pool(("first",), ("",) * 900, ("a", "b", "c"), labels, first)
    near_copy, noise = first + np.float32(0.1) * np.eye(3)[labels], rng.normal(size=(1, 900, 3))
    gains = [
        compute_marginal_gain(pool, logits, Settings().selection)
        for logits in (independent, near_copy, noise)
    ]
    assert gains[0] > gains[1] > 0 > gains[2]


def test_jobs_take_the_first_free_slot():
    assert compute_makespan([5, 3, 3, 3], 2) == 8


def resolve_space(stacks, kind):
    dataset = Dataset(
        [],
        [],
        [],
        None,
        [],
        {},
        Encoding(channels=stacks.shape[1], bits=8, kind=kind),
        sizes=[stacks.shape[2:]],
        thumbnails=stacks,
    )
    return resolve_search_space(Settings(), dataset)


def test_digits_are_not_turned_and_shells_are():
    digits = resolve_space((load_digits().images[:, None] * 15).astype(np.uint8), "image")
    assert (digits.turns, digits.colorizations) == ((1,), ("rgb",))
    rng = np.random.default_rng(0)
    shells = resolve_space(
        np.array([render_shell(species, 16, rng) for species in [*SPECIES.values()] * 10]), "lights"
    )
    assert (shells.turns[0], shells.mirror[0]) == (4, False)
    assert {"normals", "percentile"} < set(shells.colorizations)


def test_a_real_search_ends_with_an_ensemble_that_predicts(command, stripes, tmp_path):
    (tmp_path / "s.toml").write_text('[space]\nbackbones = ["resnet18"]\nsizes = [16]\nepochs = [1, 4]')
    result = command(
        "search.run", stripes, "--out", tmp_path / "run", "--budget", "30s", "--config", tmp_path / "s.toml"
    )
    assert result.returncode == 0, result.stderr
    assert command("ensemble.predict", tmp_path / "run", stripes, "--out", tmp_path / "p.csv").returncode == 0
    assert len((tmp_path / "p.csv").read_text().splitlines()) == 49


def test_consecutive_failures_are_reported_and_leave_the_rest_of_the_budget(tmp_path):
    def fail_tuned_candidates(train):
        return lambda candidate, fold: train(candidate, fold) if candidate.recipe.frozen else (None, 1)

    stopped = simulate_search(tmp_path, "100s", wrap=fail_tuned_candidates)
    assert "10 consecutive candidates failed" in stopped.incomplete_work[0]
    assert json.loads((tmp_path / "search.json").read_text())["spent"] == stopped.seconds < 20
    resumed = simulate_search(tmp_path, "100s")
    assert resumed.seconds > 40
    assert resumed.incomplete_work == []
