import torch

from tasks.training.trainer import sample_indices


def test_with_equal_weights_each_epoch_contains_each_index_once():
    epochs = sample_indices(torch.ones(50), 150, torch.Generator().manual_seed(0)).view(3, 50)
    assert (epochs.sort(1).values == torch.arange(50)).all()
    assert not torch.equal(epochs[0], epochs[1])


def test_the_count_of_an_index_in_an_epoch_is_within_one_of_its_weight():
    weights = torch.tensor([0.6] * 45 + [4.6] * 5)
    indices = sample_indices(weights, 50 * 200, torch.Generator().manual_seed(0))
    assert (indices[:50].bincount(minlength=50) - weights).abs().max() < 1
    assert (indices.bincount() / 200 - weights).abs().max() < 0.12
