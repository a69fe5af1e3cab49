from dataclasses import replace
from typing import get_args

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import accuracy_score

from ensemble.artifacts.schema import Member, Student, Timing, read_ensemble, write_ensemble
from ensemble.config import Method, Selection
from ensemble.selection.build import build_ensemble
from ensemble.selection.selector import select_members
from tasks.runtime.errors import InputError
from tests.pools import Population, make_pool, write_parquet

LATENCIES_MS = {"a": 0.1, "b": 0.2, "c": 0.4, "d": 0.7, "e": 1.5, "f": 4.0}
NAMES = tuple(f"{candidate}-{head}" for candidate in LATENCIES_MS for head in ("elm", "ridge"))
TIMING = Timing(device="a test device", ms=LATENCIES_MS)
POOL = replace(Population(member_count=12, class_count=3).draw_pool(120), members=NAMES, timing=TIMING)


def sum_latency_ms(members):
    return sum(LATENCIES_MS[candidate] for candidate in {member.name[0] for member in members})


@pytest.mark.parametrize("method", get_args(Method))
@pytest.mark.parametrize("max_ms", [0.1, 0.5, 2.0, 5.0])
@pytest.mark.parametrize("max_members", [None, 2])
def test_every_method_satisfies_both_limits(method, max_ms, max_members):
    members = select_members(POOL, Selection(method=method, max_ms=max_ms, max_members=max_members))
    assert sum_latency_ms(members) <= max_ms + 1e-12
    assert 1 <= len(members) <= (max_members or 12)


@pytest.mark.parametrize("method", get_args(Method))
def test_a_non_binding_limit_does_not_change_the_selection(method):
    assert select_members(POOL, Selection(method=method, max_ms=100)) == select_members(
        POOL, Selection(method=method)
    )


def test_a_candidate_latency_counts_once_and_may_equal_the_limit():
    members = select_members(POOL, Selection(method="average_all", max_ms=0.3))
    assert {member.name for member in members} == {"a-elm", "a-ridge", "b-elm", "b-ridge"}


@pytest.mark.parametrize("method", get_args(Method))
@pytest.mark.parametrize("has_single_group_folds", [False, True])
def test_the_estimate_excludes_a_member_above_the_latency_limit(method, has_single_group_folds):
    labels = np.arange(240) % 3
    folds = np.arange(240) % 2
    logits = np.random.default_rng(0).normal(size=(2, 240, 3))
    logits += np.array([1, 20])[:, None, None] * np.eye(3)[labels]
    pool = replace(make_pool(logits, labels), members=("a-elm", "f-elm"), timing=TIMING, folds=folds)
    pool = replace(pool, groups=folds if has_single_group_folds else None)
    ensemble = build_ensemble(pool, Selection(method=method, metric="accuracy", max_ms=1))
    assert ensemble.estimate.score == pytest.approx(accuracy_score(labels, logits[0].argmax(1)))
    assert ensemble.baselines["best_single"].score > 0.95
    assert ensemble.ms == 0.1


def test_the_suggested_limit_is_sufficient_when_an_adaptive_member_is_faster():
    with pytest.raises(InputError, match=r"Give --max-ms 0\.2 or more"):
        build_ensemble(POOL, Selection(max_ms=0.05), steered=NAMES[:2])
    assert build_ensemble(POOL, Selection(max_ms=0.2), steered=NAMES[:2]).ms <= 0.2


@pytest.fixture
def run_directory(tmp_path, write_run_record):
    (tmp_path / "logits").mkdir()
    write_parquet(tmp_path / "logits" / "all.parquet", POOL)
    samples = pq.read_table(tmp_path / "logits", columns=["sample", "label", "fold"])[:120]
    pq.write_table(samples.append_column("group", [[None] * 120]), tmp_path / "samples.parquet")
    write_run_record(tmp_path, selection={"max_ms": 1}, timing=dict(TIMING))
    return tmp_path


@pytest.mark.parametrize(
    ("flags", "ms"), [((), 1), (("--max-ms", 0.3), 0.3), (("--max-ms", "inf"), sum(LATENCIES_MS.values()))]
)
def test_the_flag_overrides_the_stored_limit_and_the_latency_is_printed(run_directory, command, flags, ms):
    result = command(
        "ensemble.select", run_directory, "--method", "average_all", "--out", run_directory / "e.json", *flags
    )
    latency_ms = sum_latency_ms(read_ensemble(run_directory / "e.json").members)
    assert ms / 2 < latency_ms <= ms + 1e-12
    assert f"They take {latency_ms:g} ms a sample on a test device." in result.stdout


@pytest.mark.parametrize(
    ("source", "timing", "max_ms", "message"),
    [
        (".", LATENCIES_MS, 0.01, "Give --max-ms 0.1 or more"),
        (".", LATENCIES_MS, 0, "above 0"),
        (".", LATENCIES_MS, "nan", "above 0"),
        (".", None, 1, "again with --max-ms"),
        (".", {"a": 0.1}, 1, "again with --max-ms"),
        ("logits", LATENCIES_MS, 1, "bound a pool with --max-members"),
    ],
)
def test_an_unusable_limit_is_an_error_with_a_remedy(
    run_directory, write_run_record, command, source, timing, max_ms, message
):
    write_run_record(run_directory, timing=timing and {"device": "a test device", "ms": timing})
    result = command(
        "ensemble.select", run_directory / source, "--max-ms", max_ms, "--out", run_directory / "e.json"
    )
    assert result.returncode == 2
    assert message in result.stderr
    assert not (run_directory / "e.json").exists()


def test_a_student_is_archived_and_restored_with_its_teacher(run_directory, command, monkeypatch):
    monkeypatch.setattr("ensemble.report.page.write_report", lambda *_: None)
    command("ensemble.select", run_directory)
    teacher = read_ensemble(run_directory / "ensemble.json")
    file = run_directory / "distilled" / "ensemble.json"
    common_fields = teacher.model_dump(include={"classes", "metric", "calibration"})
    members = [Member(name="small-linear", weight=1, temperature=1)]
    write_ensemble(file, Student(**common_fields, members=members, teacher=teacher, ms=0.01))
    content = file.read_text()

    command("ensemble.select", run_directory, "--max-members", 1, "--out", run_directory / "other.json")
    assert file.exists()
    assert (
        "moved to outdated-distilled-1"
        in command("ensemble.select", run_directory, "--max-members", 1).stderr
    )
    assert not file.parent.exists()
    command("ensemble.select", run_directory)
    assert file.read_text() == content
