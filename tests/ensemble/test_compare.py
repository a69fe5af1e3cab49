import re
import shutil

import pytest

from ensemble.artifacts.schema import read_ensemble
from ensemble.selection.comparison import compare_runs

FROZEN = {"frozen": True, "heads": ("ridge",)}


@pytest.fixture(scope="module")
def runs(command, write_run, write_stripes, tmp_path_factory):
    """Return a run that sees the classes' colours, and one on renamed files that sees only grey."""
    root = tmp_path_factory.mktemp("compare")
    data = write_stripes(root / "data", 60)
    renamed = shutil.copytree(data, root / "renamed")
    for path in list(renamed.glob("*/*")):
        path.rename(path.with_name(f"x{path.name}"))
    first = write_run(root / "a", data, [FROZEN])
    second = write_run(root / "b", renamed, [FROZEN | {"colorization": "luma"}])
    for run in first, second:
        assert command("ensemble.select", run).returncode == 0
    return first, second


def test_the_scores_are_the_runs_estimates_and_their_difference_is_paired(command, runs):
    expected = [read_ensemble(run / "ensemble.json").estimate.score for run in runs]
    comparison = compare_runs(*runs)
    assert comparison.scores == pytest.approx(expected)
    assert comparison.sample_count == 120
    assert comparison.difference.low < expected[1] - expected[0] < comparison.difference.high < 0
    assert "A is better, beyond noise" in command("ensemble.compare", *runs).stdout
    assert re.search(
        r"\+0.000 to \+0.000\)\n.*within noise", command("ensemble.compare", runs[0], runs[0]).stdout
    )


def test_runs_without_shared_images_are_refused(command, runs, write_run, write_stripes, tmp_path):
    other = write_run(tmp_path / "run", write_stripes(tmp_path / "data", 6, seed=9), [FROZEN])
    result = command("ensemble.compare", runs[0], other)
    assert (result.returncode, "share no images" in result.stderr) == (2, True)
