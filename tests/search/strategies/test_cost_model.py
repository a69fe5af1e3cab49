from types import SimpleNamespace

import pytest

from search.strategies.cost_model import CostModel, Probe
from tasks.recipe import Candidate, Recipe


def create_candidate(backbone, size):
    return Candidate(colorization="rgb", backbone=backbone, recipe=Recipe(size=size), seed=0)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_slow_small_job_makes_a_large_one_more_expensive_only_on_a_cpu(monkeypatch, on_gpu):
    monkeypatch.setattr(CostModel, "probe_backbone", lambda *_: Probe(1e-7, 1e-3, 512))
    cost_model = CostModel(
        SimpleNamespace(dataset=SimpleNamespace(ids=range(1000), encoding=SimpleNamespace(channels=3))),
        3,
        on_gpu=on_gpu,
    )
    small, large = create_candidate("resnet18", 32), create_candidate("convnext", 224)
    before = cost_model.estimate_job_seconds(large)
    cost_model.record_duration(small, 10)
    assert cost_model.estimate_job_seconds(small) == pytest.approx(10)
    assert (cost_model.estimate_job_seconds(large) > before) == (not on_gpu)
