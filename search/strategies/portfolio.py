"""The entries of portfolio.toml, and their projection into a search space."""

import math
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from search.config.settings import Settings
from search.config.space import Space
from search.strategies.default_space import count_core_seconds
from search.strategies.sampler import Parameters
from tasks.data.dataset import Dataset

BATCH_SIZE = 32
# Below this median side, in px, upsampling adds no detail and fine-tuning gains most.
MIN_LARGE_IMAGE_SIDE = 56


class _Entry(BaseModel, frozen=True, extra="forbid"):
    id: str
    max_time_fraction: float  # Of the remaining time.
    colorization_index: int = 0  # Into the colorizations that suit the data, cyclically.

    def get_colorization(self, colorizations: Sequence[str]) -> str:
        return colorizations[self.colorization_index % len(colorizations)]


class FrozenEntry(_Entry, frozen=True):
    """A frozen backbone with kernel heads, at the largest of `sizes` that fits its time."""

    backbone: str
    sizes: tuple[int, ...]
    priority_size: int = 0  # Up to this size, the entry may take all the remaining time.
    images: Literal["small", "large", "channels", "any"] = "any"
    # From this budget on it runs even if the default space lacks its backbone, which is then downloaded.
    min_core_seconds: float = math.inf
    is_supplement: bool = False  # Too weak to be the first member.
    orientation: int = 0
    zoom: float = 1
    adapter_step_count: int = 0  # If set, each fold trains adapters before its heads are fitted.

    @property
    def is_plain(self) -> bool:
        """Return whether it shows the data as a simple script would."""
        return (self.colorization_index, self.orientation, self.zoom) == (0, 0, 1)


class TunedEntry(_Entry, frozen=True):
    """Target hyperparameters. `project_to_space` maps them to the nearest values of a space."""

    backbone: str | None = None  # None is the first of the space.
    size: int
    drop_stages: int = 0
    step_count: int
    has_rotation: bool = False


class Portfolio(BaseModel, frozen=True, extra="forbid"):
    frozen: tuple[FrozenEntry, ...]
    tuned: tuple[TunedEntry, ...]


PORTFOLIO = Portfolio(**tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")))


def list_frozen_entries(space: Space, dataset: Dataset, settings: Settings) -> list[FrozenEntry]:
    """Return the frozen entries for this data, and one for each backbone of the user's that has none.

    Adapters have their own recipe, so the user's [recipe] excludes them.
    """
    named_backbones = settings.space.backbones
    traits = "any", dataset.encoding.kind, "large" if dataset.median_side >= MIN_LARGE_IMAGE_SIDE else "small"
    core_seconds = -1 if named_backbones else count_core_seconds(settings)
    entries = [
        entry
        for entry in PORTFOLIO.frozen
        if entry.images in traits
        and not (entry.adapter_step_count and settings.recipe.keys() - {"size", "fit"})
        and (entry.backbone in space.backbones or core_seconds >= entry.min_core_seconds)
    ]
    listed_backbones = {entry.backbone for entry in entries}
    sizes = (64, 96, 128, 160, 224)
    return entries + [
        FrozenEntry(
            id=f"named-{backbone}",
            backbone=backbone,
            sizes=sizes,
            priority_size=sizes[0],
            max_time_fraction=0.25,
        )
        for backbone in named_backbones
        if backbone not in listed_backbones
    ]


def project_to_space(entry: TunedEntry, space: Space, train_sample_count: int) -> Parameters | None:
    """Return the point of `space` nearest to `entry`, or None if the space has nothing similar."""
    if entry.backbone and (entry.backbone not in space.backbones or (entry.size > 96 >= max(space.sizes))):
        return None
    epochs = math.ceil(entry.step_count * BATCH_SIZE / train_sample_count)
    return {
        "colorization": entry.get_colorization(space.colorizations),
        "backbone": entry.backbone or space.backbones[0],
        "size": min(space.sizes, key=lambda size: abs(size - entry.size)),
        "drop_stages": min(space.drop_stages, key=lambda count: abs(count - entry.drop_stages)),
        "epochs": min(max(epochs, space.epochs[0]), space.epochs[1]),
        "rate_factor": min(max(1.0, space.rate_factor[0]), space.rate_factor[1]),
        "turns": space.turns[0],
        "mirror": space.mirror[0],
        "wobble": space.wobble[-1 if entry.has_rotation else 0],
        "shift": space.shift[0],
    }
