import pytest

from search.jobs import FineTuneJob
from search.storage.backbone_store import BackboneStore
from search.strategies.cost_model import CostModel
from search.strategies.probe import Probe
from tasks.recipe import Candidate, Recipe
from tests.replay import create_ridge_problem


@pytest.fixture
def create_cost_model(monkeypatch):
    monkeypatch.setattr("search.strategies.cost_model.time_forward_pass", lambda *_: Probe(4e-6, 1e-3, 512))
    dataset, *_ = create_ridge_problem(0, sample_count=1000)
    return lambda on_gpu: CostModel(BackboneStore(), dataset, 3, on_gpu=on_gpu)


def create_candidate(backbone, size, **fields):
    return Candidate(colorization="rgb", backbone=backbone, recipe=Recipe(size=size, **fields), seed=0)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_slow_small_job_makes_a_large_one_more_expensive_only_on_a_cpu(create_cost_model, on_gpu):
    cost_model = create_cost_model(on_gpu)
    small = FineTuneJob(create_candidate("resnet18", 32), 0)
    large = FineTuneJob(create_candidate("convnext", 224), 0)
    before = cost_model.estimate_job_seconds(large)
    cost_model.estimate_job_seconds(small)
    cost_model.record_duration(small, 400)
    assert cost_model.estimate_job_seconds(small) == pytest.approx(400)
    assert (cost_model.estimate_job_seconds(large) > before) == (not on_gpu)


@pytest.mark.parametrize("size", [16, 224])
def test_a_frozen_candidate_never_costs_more_on_a_gpu(create_cost_model, size):
    candidate = create_candidate("dinov2", size, frozen=True, heads=("kernel_rbf",), turns=1)
    on_cpu, on_gpu = (
        create_cost_model(on_gpu).estimate_candidate_seconds(candidate) for on_gpu in (False, True)
    )
    assert on_gpu < on_cpu
