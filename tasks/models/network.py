"""A candidate's network: a backbone, an optional neck and the linear head that is trained with them."""

from typing import cast

import torch
from torch import Tensor, nn

from tasks.backbones.pretrained import Weights
from tasks.colorizations.builtin import COLORIZATIONS
from tasks.models.backbone import Backbone
from tasks.models.pooling import FeatureBlock
from tasks.models.transforms import apply_transforms, get_orientation_matrices
from tasks.models.weight_init import SkipWeightInit
from tasks.recipe import Candidate
from tasks.runtime.device import gather_rows, use_mixed_precision
from tasks.runtime.heartbeat import Heartbeat

# Pixels per inference batch, by device type. A CPU is fastest while the activations fit in its cache.
BATCH_PIXEL_COUNTS = {"cpu": 2**18, "cuda": 2**22, "mps": 2**20}


class Network(nn.Module):
    def __init__(
        self, candidate: Candidate, channel_count: int, class_count: int, pretrained: Weights | None
    ) -> None:
        super().__init__()
        recipe = candidate.recipe
        self.recipe = recipe
        self.colorization = COLORIZATIONS[candidate.colorization]
        self.class_count = class_count
        dummy_input = torch.zeros(1, channel_count, recipe.size, recipe.size)
        dummy_image = apply_transforms(
            self.colorization,
            dummy_input,
            torch.zeros(1, dtype=torch.long),
            get_orientation_matrices(recipe)[:1],
        )
        self.trunk = Backbone(
            candidate.backbone, recipe, dummy_image.shape[1], pretrained, candidate.architecture
        ).eval()
        with torch.no_grad():
            blocks = [
                FeatureBlock(role, block.shape[1]) for role, block in self.trunk.compute_blocks(dummy_image)
            ]
        feature_count = sum(block.width for block in blocks)
        self.feature_blocks = [FeatureBlock("final", recipe.neck)] if recipe.neck else blocks
        with SkipWeightInit():  # A trainer initializes the new layers from its own generator.
            self.neck = nn.Linear(feature_count, recipe.neck) if recipe.neck else nn.Identity()
        feature_count = recipe.neck or feature_count
        self.after_neck: nn.Module = nn.Identity()
        if recipe.neck:
            self.after_neck = nn.Sequential(nn.ReLU(), nn.BatchNorm1d(feature_count))
        elif recipe.adapter_rank:  # The linear layer then learns within the few steps that adapters get.
            self.after_neck = nn.BatchNorm1d(feature_count, affine=False)
        # All orientations share one set of outputs, and `pose_aware` adds a correction for each. A mirrored
        # left-coiling shell is then still classified as left-coiling, so augmentation cannot erase a class.
        self.correction_count = (
            recipe.orientation_count if recipe.pose_aware and recipe.orientation_count > 1 else 0
        )
        with SkipWeightInit():
            self.linear = nn.Linear(feature_count, (1 + self.correction_count) * class_count)
        self.to(memory_format=torch.channels_last)

    def get_new_layers(self) -> nn.Module:
        return nn.ModuleList([self.neck, self.after_neck, self.linear])

    def reset_new_layers(self) -> None:
        for layer in self.get_new_layers().modules():
            if isinstance(layer, nn.Linear | nn.BatchNorm1d):
                layer.reset_parameters()
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, channels: Tensor, views: Tensor, affine_matrices: Tensor) -> Tensor:
        """Return float32 features (batch, features). Only the backbone uses the caller's mixed precision."""
        with torch.autocast(channels.device.type, enabled=False):
            images = apply_transforms(self.colorization, channels, views, affine_matrices)
        features: Tensor = self.trunk(images)
        with torch.autocast(channels.device.type, enabled=False):
            return cast(Tensor, self.neck(features.float()))

    def compute_logits(self, features: Tensor, orientations: Tensor) -> Tensor:
        """Return logits (batch, classes) from `features` (batch, features) and `orientations` (batch,)."""
        outputs: Tensor = self.linear(self.after_neck(features)).unflatten(1, (-1, self.class_count))
        if not self.correction_count:
            return outputs[:, 0]
        return (
            outputs[:, 0]
            + outputs.gather(1, (1 + orientations)[:, None, None].expand(-1, 1, self.class_count))[:, 0]
        )

    def get_tta_shape(self, channel_count: int) -> tuple[int, int, int]:
        """Return the shape of one sample's features: (orientations, views, features)."""
        orientation_count = self.recipe.orientation_count if self.recipe.test_poses else 1
        view_count = channel_count if self.colorization.view_per_frame else self.colorization.test_views
        return orientation_count, view_count, self.linear.in_features

    def compute_tta_features(self, channels: Tensor) -> Tensor:
        """Return a batch's test-time augmentation features: (samples, orientations, views, features)."""
        orientation_count, view_count, _ = self.get_tta_shape(channels.shape[1])
        affine_matrices = get_orientation_matrices(self.recipe)[:orientation_count].to(channels.device)
        zeros = torch.zeros(channels.shape[0], dtype=torch.long, device=channels.device)
        features = [
            self(channels, zeros + view, matrix.expand(channels.shape[0], 2, 3))
            for matrix in affine_matrices
            for view in range(view_count)
        ]
        return torch.stack(features, 1).view(channels.shape[0], len(affine_matrices), view_count, -1)

    def get_batch_size(self, device: torch.device) -> int:
        """Return the number of samples in an inference batch."""
        return max(1, BATCH_PIXEL_COUNTS[device.type] // self.recipe.input_size**2)

    def extract_features(
        self, channels: Tensor, indices: Tensor, heartbeat: Heartbeat | None = None
    ) -> Tensor:
        """Return `compute_tta_features` of `channels[indices]`, computed in batches with mixed precision."""
        self.eval()
        device = self.linear.weight.device
        features = []
        for batch_indices in indices.to(channels.device).split(self.get_batch_size(device)):
            if heartbeat:
                heartbeat.record()
            with torch.no_grad(), use_mixed_precision(device):
                features.append(self.compute_tta_features(gather_rows(channels, batch_indices, device)))
        return torch.cat(features)
