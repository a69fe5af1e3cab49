"""A backbone without its classifier, which maps each image with values in 0..255 to a feature vector."""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import timm
import torch
import torchvision
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import Eva, VisionTransformer, adapt_input_conv
from torch import Tensor, nn

from tasks.backbones.hub_architecture import get_creation_options
from tasks.backbones.names import STATISTICS_BACKBONE, get_timm_name
from tasks.backbones.pretrained import CUSTOM_BACKBONES, Weights, has_stages
from tasks.models.cpu_convolution import replace_convolutions
from tasks.models.pooling import FeatureRole, pool_depths, select_stages
from tasks.models.statistics import BandStatistics
from tasks.models.weight_init import SkipWeightInit
from tasks.recipe import Architecture, Recipe
from tasks.runtime.device import as_tensor

IMAGENET_STATISTICS = IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor
    resampling: Tensor | None  # (backbone size, recipe size)

    def __init__(
        self,
        backbone: str,
        recipe: Recipe,
        channel_count: int,
        pretrained: Weights | None,
        architecture: Architecture | None = None,
    ) -> None:
        """Build the backbone. If `pretrained` is None, the weights are random until the caller loads some."""
        super().__init__()
        state = {name: as_tensor(array) for name, array in (pretrained or {}).items()}
        self.size = recipe.input_size
        self.channel_count = channel_count
        self.pooling = recipe.pooling
        self._has_adapters = bool(recipe.adapter_rank)
        self.stages: list[int] = []  # Those that are pooled; empty for the model's own pooling.
        self.model: Any
        if not has_stages(backbone) and (recipe.drop_stages or recipe.pooling != "own"):
            raise ValueError(
                f"drop_stages={recipe.drop_stages} and pooling={recipe.pooling!r} need a timm backbone. "
                f"For {backbone}, set drop_stages=0 and pooling='own'."
            )
        if backbone == STATISTICS_BACKBONE:
            self.model = BandStatistics()
            mean, std = (0.0,) * 3, (1 / 255,) * 3  # The values stay in 0..255.
        elif not has_stages(backbone):
            create_model = _create_custom_model if backbone in CUSTOM_BACKBONES else _create_torchvision_model
            self.model = create_model(backbone, state)
            _adapt_first_convolution(self.model, channel_count)
            # torchvision's GoogLeNet was trained on values in -1..1.
            midpoints = (0.5, 0.5, 0.5)
            mean, std = (midpoints, midpoints) if backbone == "googlenet" else IMAGENET_STATISTICS
        else:
            timm_name = architecture.name if architecture else get_timm_name(backbone)
            if patch_match := re.search(r"patch(\d+)", timm_name):
                self.size += -self.size % int(patch_match[1])
            self.model = _create_timm_model(timm_name, architecture, channel_count, self.size, state)
            mean = self.model.pretrained_cfg["mean"]
            std = self.model.pretrained_cfg["std"]
            if recipe.drop_stages or recipe.pooling != "own":
                stage_count = len(self.model.feature_info)
                last_stage = stage_count - 1 - recipe.drop_stages
                if last_stage < 0:
                    raise ValueError(
                        f"drop_stages={recipe.drop_stages} is too large: it has only {stage_count} stages. "
                        f"Set drop_stages to at most {stage_count - 1}."
                    )
                self.model.prune_intermediate_layers([last_stage])
                self.stages = select_stages(last_stage + 1) if recipe.pooling == "depths" else [last_stage]
        replace_convolutions(self.model)
        resampling = _build_resampling_matrix(recipe.size, self.size) if recipe.resolution else None
        self.register_buffer("resampling", resampling, persistent=False)
        for name, values in ("mean", mean), ("std", std):
            pixel_values = 255 * torch.tensor(values)
            pixel_values = pixel_values if channel_count == len(pixel_values) else pixel_values.mean()
            self.register_buffer(name, pixel_values.view(-1, 1, 1), persistent=False)

    @property
    def default_learning_rate(self) -> float:
        """Return the default learning rate.

        Without batch normalization, as in transformers and VGG, a high rate destroys the pretrained features.
        """
        if self._has_adapters:
            return 7e-4
        return 1e-3 if any(isinstance(layer, nn.BatchNorm2d) for layer in self.modules()) else 5e-5

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([features for _, features in self.compute_blocks(images)], 1)

    def compute_blocks(self, images: Tensor) -> list[tuple[FeatureRole, Tensor]]:
        """Return the blocks of the feature vector, each (batch, width), with their roles."""
        images = self.normalize_images(images)
        if not self.stages:
            outputs = self.model(images)
            return [("final", outputs.mean((2, 3)) if outputs.ndim == 4 else outputs)]
        feature_maps, class_tokens = self.compute_feature_maps(images)
        if self.pooling == "depths":
            return pool_depths(images, feature_maps, class_tokens)
        features = feature_maps[0].mean((2, 3))
        if self.pooling == "mean_max":
            features = torch.cat([features, feature_maps[0].amax((2, 3))], 1)
        return [("final", features)]

    def normalize_images(self, images: Tensor) -> Tensor:
        """Return the model's input: resized, and standardized as in its pretraining."""
        if self.resampling is not None:
            with torch.autocast(images.device.type, enabled=False):
                images = self.resampling @ images @ self.resampling.T
        elif images.shape[-1] != self.size:
            images = nn.functional.interpolate(images, self.size, mode="bilinear")
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def compute_feature_maps(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return the maps of `stages` for normalized images, and their class tokens if those are pooled."""
        has_class_token = self.pooling == "depths" and _has_class_token(self.model)
        options = {"return_prefix_tokens": True} if has_class_token else {}
        outputs = self.model.forward_intermediates(
            images, self.stages, norm=True, stop_early=True, intermediates_only=True, **options
        )
        if has_class_token:
            return [maps for maps, _ in outputs], [tokens[:, 0] for _, tokens in outputs]
        return outputs, []


def _has_class_token(model: nn.Module) -> bool:
    return isinstance(model, VisionTransformer | Eva) and model.cls_token is not None


def _build_resampling_matrix(input_size: int, output_size: int) -> Tensor:
    """Return antialiased bilinear weights. Unlike a resize operator, a product is equal in all runtimes."""
    identity = torch.eye(input_size)[None, None]
    return nn.functional.interpolate(identity, (output_size, input_size), mode="bilinear", antialias=True)[
        0, 0
    ]


def _preserve_random_state() -> AbstractContextManager[None]:
    """Restore the CPU's global generator on exit. Model constructors draw from it and accept no other."""
    return torch.random.fork_rng(devices=[])


def _create_timm_model(
    name: str, architecture: Architecture | None, channel_count: int, size: int, state: dict[str, Tensor]
) -> Any:
    options = get_creation_options(architecture) if architecture else {}
    config = timm.models.resolve_pretrained_cfg(name, options.get("pretrained_cfg"))
    if config.fixed_input_size or "img_size" in options:
        options["img_size"] = size
    options |= {"pretrained_cfg_overlay": {"state_dict": state}, "in_chans": channel_count}
    # With num_classes=0, timm would silently ignore missing weights, so remove the classifier afterwards.
    with _preserve_random_state(), SkipWeightInit() if state else nullcontext():
        model: Any = timm.create_model(name, bool(state), **options)
    model.pretrained_cfg.pop("state_dict", None)
    model.reset_classifier(0)
    return model


def _create_custom_model(name: str, state: dict[str, Tensor]) -> nn.Module:
    with _preserve_random_state():
        model = CUSTOM_BACKBONES[name]()
    if state:
        model.load_state_dict(state)
    return model


def _adapt_first_convolution(model: nn.Module, channel_count: int) -> None:
    """Make a first convolution for RGB accept `channel_count` channels."""
    convolution = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    if convolution and convolution.in_channels == 3:
        convolution.weight = nn.Parameter(adapt_input_conv(channel_count, convolution.weight.detach()))
        convolution.in_channels = channel_count


def _create_torchvision_model(name: str, state: dict[str, Tensor]) -> nn.Module:
    options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
    with _preserve_random_state():
        model: nn.Module = torchvision.models.get_model(name, **options)
    if state:
        model.load_state_dict({key: value for key, value in state.items() if not key.startswith("aux")})
    classifier_name = [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear)][-1]
    model.set_submodule(classifier_name, nn.Identity())
    return model
