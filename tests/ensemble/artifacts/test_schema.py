import json

import pytest

from ensemble.artifacts.schema import read_ensemble, write_ensemble
from ensemble.config import Selection
from ensemble.selection.build import build_ensemble
from tasks.runtime.errors import InputError
from tests.pools import Population


def test_an_ensemble_is_written_in_its_format_and_read_back(tmp_path):
    ensemble = build_ensemble(Population(member_count=3).draw_pool(50), Selection())
    path = tmp_path / "ensemble.json"
    write_ensemble(path, ensemble)
    written = json.loads(path.read_text())
    assert (written["format"], written["test"]) == (3, None)
    assert list(written["members"][0]) == ["name", "weight", "temperature"]
    assert list(written["estimate"]) == ["score", "low", "high"]
    assert list(written["baselines"]) == ["best_single", "average_all", "top_5", "greedy"]
    assert read_ensemble(path) == ensemble


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 4}', "format 4, which is newer"),
        ('{"format": 1}', "damaged. In classes"),
        ("{", "damaged"),
    ],
)
def test_a_newer_or_damaged_file_is_refused(tmp_path, text, message):
    (tmp_path / "ensemble.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_ensemble(tmp_path / "ensemble.json")
