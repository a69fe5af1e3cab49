import pytest
import torch

from tasks.backbones.pretrained import download_weights
from tasks.models.network import Network
from tasks.recipe import Candidate, Recipe


@pytest.mark.parametrize(
    ("backbone", "is_pretrained"),
    [("resnet18", True), ("resnet18", False), ("dinov2", True), ("googlenet", False)],
)
def test_building_a_network_preserves_the_global_random_state_and_thread_count(backbone, is_pretrained):
    candidate = Candidate(colorization="rgb", backbone=backbone, recipe=Recipe(size=32, neck=4), seed=0)
    weights = download_weights(backbone) if is_pretrained else None
    random_state = torch.get_rng_state()
    thread_count = torch.get_num_threads()
    Network(candidate, 3, 2, weights)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.get_num_threads() == thread_count
