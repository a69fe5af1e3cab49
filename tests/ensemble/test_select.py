import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from ensemble.artifacts.schema import TestScore, read_ensemble, write_ensemble
from ensemble.select import main
from tasks.runtime.errors import InputError
from tests.pools import Population, write_parquet

POOL = Population(member_count=6).draw_pool(100)


@pytest.fixture
def run(tmp_path, monkeypatch, write_run_record):
    monkeypatch.setattr("ensemble.report.page.write_report", lambda *_: None)
    (tmp_path / "logits").mkdir()
    write_parquet(tmp_path / "logits" / "all.parquet", POOL)
    samples = pq.read_table(tmp_path / "logits", columns=["sample", "label", "fold"])[:100]
    pq.write_table(samples.append_column("group", [[None] * 100]), tmp_path / "samples.parquet")
    write_run_record(tmp_path, selection={"metric": "mcc", "max_members": 2}, steered=[POOL.members[1]])
    return tmp_path


def run_select(*arguments):
    line = [sys.executable, "-X", "importtime", "-m", "ensemble.select", *arguments]
    result = subprocess.run(line, capture_output=True, text=True)
    return result, {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize("source", ["logits", "."])
def test_the_command_selects_from_a_pool_or_run_without_heavy_imports(run, source):
    result, imported = run_select(run / source, "--out", run / "e.json", "--method", "top_5")
    assert result.returncode == 0
    assert f"{read_ensemble(run / 'e.json').estimate.score:.3f}" in result.stdout.splitlines()[0]
    assert "numpy" in imported
    assert not imported & {"torch", "ray", "sklearn", "scipy.stats"}
    assert source == "." or "pandas" not in imported  # PyArrow imports it while a run is read.


def test_help_does_not_import_numpy():
    result, imported = run_select("--help")
    assert "--max-members" in result.stdout
    assert "numpy" not in imported


def test_bad_input_exits_2_without_a_traceback(tmp_path):
    (tmp_path / "pool.parquet").write_text("member,sample")
    result, _ = run_select(tmp_path / "pool.parquet", "--out", tmp_path / "e.json")
    assert result.returncode == 2
    assert "cannot be read as Parquet" in result.stderr
    assert "Traceback" not in result.stderr


def test_flags_override_the_defaults_of_a_run(run):
    main(run, method="top_5")
    ensemble = read_ensemble(run / "ensemble.json")
    assert (ensemble.method, ensemble.metric, ensemble.steered) == ("top_5", "mcc", 1)
    assert len(ensemble.members) == 2


@pytest.mark.parametrize(
    ("flags", "is_kept"), [({}, True), ({"max_members": 1}, False), ({"metric": "accuracy"}, False)]
)
def test_a_test_score_is_kept_only_for_an_equivalent_ensemble(run, flags, is_kept):
    path = run / "ensemble.json"
    test = TestScore(score=0.5, accuracy=0.6, samples=10)
    main(run)
    write_ensemble(path, read_ensemble(path).model_copy(update={"test": test}))
    main(run, **flags)
    assert read_ensemble(path).test == (test if is_kept else None)


def test_a_newer_run_is_refused(run):
    (run / "run.json").write_text('{"format": 4}')
    with pytest.raises(InputError, match="newer"):
        main(run)


def test_the_pool_is_never_overwritten(run):
    with pytest.raises(InputError, match="the pool itself"):
        main(run / "logits" / "all.parquet", out=run / "logits" / "all.parquet")
