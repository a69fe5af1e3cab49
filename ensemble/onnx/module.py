"""An ensemble as one traceable PyTorch module, from resized stacks to probabilities."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ensemble.inference.classifier import Classifier
from ensemble.scoring.fusion import MIN_RELATIVE_LOGIT
from ensemble.scoring.thresholds import get_threshold
from tasks.colorizations.builtin import Colorization, apply_colorization, count_planes, quantize_channels
from tasks.data.resize import Shape
from tasks.models.backbone import Backbone
from tasks.models.network import Network
from tasks.models.transforms import apply_transforms, get_orientation_matrices


class EnsembleModule(nn.Module):
    def __init__(self, classifier: Classifier, run_backbone: Callable[[Backbone, Tensor], Tensor]) -> None:
        """Wrap `classifier`. `run_backbone` maps images to features, so that tracing can skip backbones."""
        super().__init__()
        self.classifier = classifier
        self.run_backbone = run_backbone
        self.encoding = classifier.record.encoding
        self.shapes = sorted(classifier.shapes)
        self.offset, self.gain = map(torch.from_numpy, self.encoding.get_offset_and_gain())
        self.loaded_models = {
            name: models.load_models(count_planes(models.candidate.colorization, self.encoding))
            for name, models in classifier.models.items()
        }
        self.tta_transforms = {
            name: _TtaTransform(models[0].network) for name, models in self.loaded_models.items()
        }
        networks = [network for models in self.loaded_models.values() for network, _ in models]
        # Frozen views share layers. If one is registered twice, the tracer replaces every module by a proxy.
        self.layers = nn.ModuleList(
            dict.fromkeys(layer for network in networks for layer in network.get_new_layers().children())
        )

    def forward(self, *stacks: Tensor) -> dict[str, Tensor]:
        """Return the outputs by name. With units, all samples of a batch are taken as one unit.

        stacks: unscaled floats of shape (samples, frames, size, size), one tensor per entry of `shapes`.
        """
        channels: dict[tuple[str, Shape], Tensor] = {}
        logits = {}
        for name, models in self.loaded_models.items():
            candidate = self.classifier.models[name].candidate
            colorization, shape = key = candidate.colorization, candidate.recipe.shape
            if key not in channels:
                channels[key] = self._colorize_stacks(colorization, stacks[self.shapes.index(shape)])
            images = self.tta_transforms[name](channels[key])
            batch = images.flatten(0, 2)
            flat_features = [network.neck(self.run_backbone(network.trunk, batch)) for network, _ in models]
            features = [
                fold_features.view(*images.shape[:3], fold_features.shape[1])
                for fold_features in flat_features
            ]
            for head in self.classifier.members[name]:
                fold_logits = [
                    model.compute_logits(head, fold_features)
                    for model, fold_features in zip(models, features, strict=True)
                ]
                logits[f"{name}-{head}"] = torch.cat(fold_logits)
        ensemble = self.classifier.ensemble
        probabilities = self._fuse_logits(logits)
        outputs = {"probabilities": probabilities}
        if ensemble.unit:
            means = {name: values.mean(1, keepdim=True) for name, values in logits.items()}
            probabilities = outputs["unit_probabilities"] = self._fuse_logits(means)
        if threshold := get_threshold(ensemble, ensemble.classes):
            is_positive = torch.arange(len(ensemble.classes)) == threshold.class_index
            positive_scores = torch.where(probabilities >= threshold.probability, 2.0, -1.0)
            outputs["prediction"] = torch.where(is_positive, positive_scores, probabilities).argmax(1)
        return outputs

    def _colorize_stacks(self, colorization: str, stacks: Tensor) -> Tensor:
        if self.encoding.bits > 8:
            stacks = ((stacks - self.offset) * self.gain).clamp(0, 255)
        channels = apply_colorization(colorization, stacks, self.encoding.kind == "lights")
        return quantize_channels(channels, self.encoding).float()

    def _fuse_logits(self, logits: dict[str, Tensor]) -> Tensor:
        """Return fused, calibrated probabilities.

        Mirrors `ensemble.scoring.fusion`, which selection needs in NumPy and which cannot be traced.
        """
        ensemble = self.classifier.ensemble
        weighted_probabilities = []
        for member in ensemble.members:
            member_logits = logits[member.name]
            scaled_logits = (member_logits - member_logits.amax(2, keepdim=True)) / member.temperature
            probabilities = scaled_logits.clamp(min=MIN_RELATIVE_LOGIT).softmax(2).mean(0)
            weighted_probabilities.append(member.weight * probabilities)
        return (ensemble.calibration * torch.stack(weighted_probabilities).sum(0).log()).softmax(1)


class _TtaTransform:
    """The inputs of `Network.compute_tta_features` as one batch, so each backbone is traced once."""

    def __init__(self, network: Network) -> None:
        recipe = network.recipe
        self.colorization = network.colorization
        self.matrices = get_orientation_matrices(recipe)[: None if recipe.test_poses else 1]
        # An orientation permutes pixels. Indexing is faster than resampling and traces for any batch size.
        coordinates = torch.arange(recipe.size)
        grid = torch.stack(torch.meshgrid(coordinates, coordinates, indexing="ij")).expand(
            len(self.matrices), -1, -1, -1
        )
        permutations = (self.matrices * recipe.zoom).round()
        rows, columns = (
            apply_transforms(Colorization(), grid, torch.zeros(()), permutations).round().long().unbind(1)
        )
        self.source_indices = [source.flatten().clone() for source in rows * recipe.size + columns]
        # A central magnification is the same linear map (size, size) along each axis.
        self.zoom_matrix = None
        if recipe.zoom > 1:
            identity = torch.eye(recipe.size)[None, None]
            zoom_rows = torch.tensor([[[1, 0, 0], [0, 1 / recipe.zoom, 0]]])
            self.zoom_matrix = apply_transforms(Colorization(), identity, torch.zeros(()), zoom_rows)[
                0, 0
            ].clone()

    def __call__(self, channels: Tensor) -> Tensor:
        """Return the augmented images: (samples, orientations, views, channels, size, size)."""
        view_count = channels.shape[1] if self.colorization.view_per_frame else self.colorization.test_views
        batch_shape = channels.shape[0], len(self.matrices), view_count
        arguments = (
            channels[:, None, None],
            torch.arange(view_count)[None, None],
            self.matrices[None, :, None, :, :2],
        )
        rendered = self.colorization.show(
            *(argument.expand(*batch_shape, *argument.shape[3:]).flatten(0, 2) for argument in arguments)
        )
        flat = rendered.reshape(*batch_shape, rendered.shape[1], -1)
        oriented = [
            flat[:, orientation].index_select(3, indices)
            for orientation, indices in enumerate(self.source_indices)
        ]
        images = torch.stack(oriented, 1).view(*batch_shape, *rendered.shape[1:])
        return images if self.zoom_matrix is None else self.zoom_matrix @ images @ self.zoom_matrix.T
