import json

import numpy as np
import pytest

from ensemble.artifacts.run_record import read_run_record
from ensemble.config import Selection
from ensemble.pool.pool import Pool
from ensemble.report.next_steps import build_budget_finding, is_material_gain
from ensemble.selection.build import build_ensemble


@pytest.mark.parametrize(
    ("late_signal", "late_head", "expected"),
    [
        (3, "ridge", "More budget would probably help"),
        (0, "linear", "add little"),
        (0, "ridge", "fine-tuning"),
    ],
)
def test_more_budget_is_advised_if_late_members_raised_the_estimate(
    write_run_record, tmp_path, late_signal, late_head, expected
):
    labels = np.arange(2000) % 2
    logits = np.random.default_rng(0).normal(size=(2, 2000, 2))
    logits += np.multiply.outer([1.5, late_signal], np.eye(2)[labels])
    pool = Pool(
        ("early-ridge", f"late-{late_head}"),
        tuple(map(str, range(2000))),
        ("c0", "c1"),
        labels,
        logits.astype(np.float32),
    )
    (tmp_path / "times.json").write_text(json.dumps({"format": 3, "completed_at": {"early": 10, "late": 60}}))
    write_run_record(tmp_path)
    finding = build_budget_finding(
        tmp_path, pool, build_ensemble(pool, Selection()), read_run_record(tmp_path)
    )
    assert expected in finding.advice[0]


def test_a_gain_is_relative_to_the_remaining_error():
    assert is_material_gain("accuracy", 0.97, 0.975)
    assert not is_material_gain("accuracy", 0.6, 0.605)
    assert is_material_gain("log_loss", 0.5, 0.4)
    assert not is_material_gain("log_loss", 0.4, 0.5)
