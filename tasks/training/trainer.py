"""The training loop, for both CPU and GPU.

A step reads fixed buffers and updates the weights in place. On a GPU it is therefore captured once as a
CUDA graph, which every later trial of the same network replays.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from tasks.models.network import Network
from tasks.models.transforms import sample_affine_matrices
from tasks.runtime.device import gather_rows, use_mixed_precision
from tasks.runtime.heartbeat import Heartbeat
from tasks.training.adapters import attach_adapters
from tasks.training.cuda_graph import Step, capture_step, check_replay
from tasks.training.seeding import UseGenerator

_RANDOM_VIEW_COUNT = 4096
_NORM_RECALIBRATION_BATCHES = 32
WARM_UP_FRACTION = 0.2  # The fraction of the steps during which a one-cycle learning rate increases.


def compute_learning_rates(network: Network, step_count: int) -> Tensor:
    """Return the learning rates (step_count, 2) of the backbone and of the new layers."""
    recipe = network.recipe
    progress = (torch.arange(step_count) + 0.5) / step_count
    cycle = torch.minimum(progress / WARM_UP_FRACTION, (1 - progress) / (1 - WARM_UP_FRACTION))
    multipliers = cycle if recipe.schedule == "one_cycle" else torch.ones(step_count)
    return multipliers[:, None] * torch.tensor(
        [recipe.rate or network.trunk.default_learning_rate, recipe.head_rate]
    )


def sample_indices(weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return `count` indices, epoch by epoch. An index's count in an epoch is within 1 of its weight.

    Oversampling a rare sample, with a new augmentation each time, is more effective than weighting its loss.
    """
    cumulative_weights = weights.double().cumsum(0) * (len(weights) / weights.double().sum())
    epochs = []
    for _ in range(-(-count // len(weights))):
        positions = (
            torch.randperm(len(weights), generator=generator) + torch.rand(1, generator=generator).double()
        )
        epochs.append(
            torch.searchsorted(cumulative_weights, positions, right=True).clamp(max=len(weights) - 1)
        )
    return torch.cat(epochs)[:count]


class Trainer:
    """A network, its optimizer and the input buffers of its step, which are reused across trials."""

    def __init__(self, network: Network, channels: Tensor, device: torch.device) -> None:
        self.network = network.to(device)
        self.device = device
        self.pretrained_state = {name: value.clone() for name, value in network.trunk.state_dict().items()}
        recipe = network.recipe
        self.channels = torch.zeros(recipe.batch, *channels.shape[1:], dtype=channels.dtype, device=device)
        self.targets = torch.zeros(len(channels), network.class_count, device=device)
        # The rows hold the indices of the sample, the view and the orientation.
        self.indices = torch.zeros(3, recipe.batch, dtype=torch.long, device=device)
        self.affine_matrices = torch.eye(2, 3, device=device).repeat(recipe.batch, 1, 1)
        self.learning_rates = torch.zeros(2, device=device)
        self._adapters = attach_adapters(network.trunk, recipe.adapter_rank) if recipe.adapter_rank else []
        self._tuned_layers = nn.ModuleList(self._adapters or [network.trunk])
        groups = [
            {"params": list(module.parameters()), "lr": rate, "weight_decay": recipe.weight_decay}
            for module, rate in zip(
                (self._tuned_layers, network.get_new_layers()), self.learning_rates, strict=True
            )
        ]
        self.optimizer = (
            torch.optim.AdamW(groups, fused=True, capturable=device.type == "cuda")
            if recipe.optimizer == "adamw"
            else torch.optim.SGD(groups, momentum=0.9, fused=True)
        )
        self.generator = torch.Generator(device)
        self.run_step: Step = self._step
        self.eager_reason: str | None = None  # Why a GPU runs without a CUDA graph.
        if device.type == "cuda":
            self.enable_graph()

    def enable_graph(self) -> None:
        """Replace the eager step by a CUDA graph, unless the capture fails or its replay is wrong."""
        self.network.train()
        try:
            self._fill_random_batch(seed=0)
            replay = capture_step(self._step, self.generator)
            # Another batch exposes any input that the capture has frozen.
            self._fill_random_batch(seed=1)
            check_replay(replay, self._step, self._get_mutable_state(), self.generator)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.eager_reason = str(error).strip().partition("\n")[0]
            self.generator = torch.Generator(self.device)  # A failed capture can leave it in capture mode.
        else:
            self.run_step = replay

    def _fill_random_batch(self, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        orientations, affine_matrices = sample_affine_matrices(
            self.network.recipe, len(self.channels), generator
        )
        samples = torch.randint(len(self.targets), orientations.shape, generator=generator)
        self.indices.copy_(torch.stack([samples, torch.zeros_like(orientations), orientations]))
        self.affine_matrices.copy_(affine_matrices)
        self.channels.copy_(torch.randint(256, self.channels.shape, generator=generator, dtype=torch.uint8))
        self.targets.copy_((5 * torch.randn(self.targets.shape, generator=generator)).softmax(1))
        self.learning_rates.copy_(
            torch.tensor([self.network.trunk.default_learning_rate / 10, 1e-3]) / (1 + seed)
        )

    def _get_mutable_state(self) -> dict[str, list[Tensor]]:
        return {
            "backbone": list(self._tuned_layers.parameters()),
            "new layers": list(self.network.get_new_layers().parameters()),
            "running statistics": [buffer for buffer in self.network.buffers() if buffer.is_floating_point()],
            "optimizer": [value for state in self.optimizer.state.values() for value in state.values()],
        }

    def _step(self) -> None:
        samples, views, orientations = self.indices
        self.optimizer.zero_grad()
        with use_mixed_precision(self.device), UseGenerator(self.generator):
            features = self.network(self.channels, views, self.affine_matrices)
        cross_entropy(self.network.compute_logits(features, orientations), self.targets[samples]).backward()
        self.optimizer.step()

    def _reset(self, seed: int) -> None:
        self.generator.manual_seed(seed)
        self.network.trunk.load_state_dict(self.pretrained_state)
        for adapter in self._adapters:
            adapter.reset(self.generator)
        with UseGenerator(self.generator):
            self.network.reset_new_layers()
        for state in self.optimizer.state.values():
            for value in state.values():
                value.zero_()
        self.network.train()

    def fit(
        self,
        channels: Tensor,
        targets: Tensor,
        train_indices: Tensor,
        sample_weights: Tensor,
        seed: int,
        heartbeat: Heartbeat | None = None,
    ) -> None:
        """Train from the pretrained weights, using only the samples at `train_indices`.

        targets: (samples, classes) probabilities.
        sample_weights: (train_indices,) relative sampling frequencies.
        """
        recipe = self.network.recipe
        generator = torch.Generator().manual_seed(seed)
        self._reset(seed)
        self.targets.copy_(targets)

        # All random values are sampled in advance. Batches span epoch boundaries, so every batch is full.
        frame_count = channels.shape[1] if self.network.colorization.view_per_frame else 1
        step_count = math.ceil(recipe.epochs * len(train_indices) * frame_count / recipe.batch)
        draw_count = step_count * recipe.batch
        order = sample_indices(sample_weights.repeat_interleave(frame_count), draw_count, generator)
        samples = train_indices[order // frame_count]
        views = order % frame_count
        if not self.network.colorization.view_per_frame:
            views = torch.randint(_RANDOM_VIEW_COUNT, (draw_count,), generator=generator)
        orientations, affine_matrices = sample_affine_matrices(recipe, draw_count, generator)
        indices = torch.stack([samples, views, orientations])

        for batch_samples, batch_indices, batch_matrices, batch_rates in zip(
            samples.to(channels.device).split(recipe.batch),
            indices.to(self.device).split(recipe.batch, 1),
            affine_matrices.to(self.device).split(recipe.batch),
            compute_learning_rates(self.network, step_count).to(self.device),
            strict=True,
        ):
            if heartbeat:
                heartbeat.record()
            self.channels.copy_(gather_rows(channels, batch_samples, self.device))
            self.indices.copy_(batch_indices)
            self.affine_matrices.copy_(batch_matrices)
            self.learning_rates.copy_(batch_rates)
            self.run_step()
        for adapter in self._adapters:
            adapter.merge()
        if recipe.settle_norms:
            last_batches = slice(-_NORM_RECALIBRATION_BATCHES * recipe.batch, None)
            self._recalibrate_batch_norms(
                channels[samples[last_batches].to(channels.device)],
                views[last_batches],
                affine_matrices[last_batches],
            )

    @torch.no_grad()
    def _recalibrate_batch_norms(self, *inputs: Tensor) -> None:
        """Replace the batch norms' running statistics by unweighted batch means under the final weights."""
        norms = [
            layer for layer in self.network.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)
        ]
        original_momenta = [norm.momentum for norm in norms]
        batches = (tensor.to(self.device).split(self.network.recipe.batch) for tensor in inputs)
        for batch_number, batch in enumerate(zip(*batches, strict=True), 1):
            for norm in norms:
                norm.momentum = 1 / batch_number
            with use_mixed_precision(self.device), UseGenerator(self.generator):
                features = self.network(*batch)
            self.network.after_neck(features)
        for norm, momentum in zip(norms, original_momenta, strict=True):
            norm.momentum = momentum
