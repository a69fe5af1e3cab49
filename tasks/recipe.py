"""Training hyperparameters (`Recipe`) and their combination with a backbone (`Candidate`)."""

import hashlib
import re
from functools import lru_cache
from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from tasks.data.covariates import Covariate
from tasks.data.resize import Shape

type HeadName = str  # One of `tasks.heads.list_head_names`.

MAX_SIZE = 2048
COVARIATE_HEADS = "kernel_covariates", "kernel_joint"

# Member names, file names and trial seeds contain a digest of these fields. Never extend this set.
_FORMAT_1_FIELDS = frozenset({
    "size", "fit", "drop_stages", "pooling", "neck", "frozen", "heads", "epochs", "batch", "optimizer",
    "schedule", "rate", "head_rate", "weight_decay", "settle_norms", "balance", "turns", "mirror",
    "pose_aware", "test_poses", "stretch", "wobble", "shift",
})  # fmt: skip

# The fields that determine a backbone's computation.
BACKBONE_FIELDS = frozenset({"size", "resolution", "drop_stages", "pooling"})
_EXTRACTOR_FIELDS = BACKBONE_FIELDS | {"fit", "turns", "mirror", "test_poses"}


class Recipe(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The hyperparameters for training a backbone. docs/settings.md explains each field."""

    size: int = Field(default=64, ge=16, le=MAX_SIZE)
    fit: Literal["pad", "squash"] = "pad"
    resolution: int | None = Field(default=None, ge=16, le=MAX_SIZE)

    drop_stages: int = Field(default=0, ge=0)
    pooling: Literal["own", "mean_max", "depths"] = "own"
    neck: int = Field(default=0, ge=0)
    adapter_rank: int = Field(default=0, ge=0, le=256)
    frozen: bool = False
    refit: bool = False
    heads: tuple[HeadName, ...] = Field(default=("linear",), min_length=1)

    epochs: int = Field(default=6, ge=1)
    batch: int = Field(default=32, ge=2)
    optimizer: Literal["adamw", "sgd"] = "adamw"
    schedule: Literal["one_cycle", "constant"] = "one_cycle"
    rate: float | None = Field(default=None, gt=0)
    head_rate: float = Field(default=5e-3, gt=0)
    weight_decay: float = Field(default=0.01, ge=0)
    settle_norms: bool = False
    balance: float = Field(default=0.5, ge=0, le=1)

    turns: Literal[1, 2, 4] = 4
    mirror: bool = False
    pose_aware: bool = True
    test_poses: bool = True
    stretch: float = Field(default=1.0, ge=1)
    wobble: float = Field(default=0.0, ge=0, le=180)
    shift: float = Field(default=0.0, ge=0, le=0.5)

    # The view of a frozen backbone: quarter turns, plus 4 for a reflection, and a central magnification.
    orientation: int = Field(default=0, ge=0, le=7)
    zoom: float = Field(default=1.0, ge=1, le=16)

    # Columns of the sheet, which follow a frozen backbone's features. `COVARIATE_HEADS` read them.
    covariates: tuple[Covariate, ...] = ()

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.frozen and (self.neck or "linear" in self.heads):
            raise ValueError(
                f'a frozen backbone has no neck and no "linear" head, but neck = {self.neck} and '
                f'heads = {list(self.heads)}; set neck = 0 and heads = ["ridge"]'
            )
        if self.adapter_rank and self.frozen:
            raise ValueError(f"adapter_rank = {self.adapter_rank} needs frozen = false")
        if self.refit and not self.frozen:
            raise ValueError("refit = true needs frozen = true")
        if (self.orientation or self.zoom > 1) and not self.frozen:
            raise ValueError("orientation and zoom need frozen = true")
        if "kernel_outlier" in self.heads and (self.pooling != "depths" or self.neck):
            raise ValueError('the head "kernel_outlier" needs pooling = "depths" and neck = 0')
        if not self.covariates and set(COVARIATE_HEADS) & set(self.heads):
            raise ValueError(f"the heads {list(COVARIATE_HEADS)} are added by --covariates; remove them")
        return self

    @property
    def input_size(self) -> int:
        """Return the side of the backbone's input, in px."""
        return self.resolution or self.size

    @property
    def covariate_width(self) -> int:
        return sum(covariate.width for covariate in self.covariates)

    @property
    def shape(self) -> Shape:
        return Shape(self.size, self.fit)

    @property
    def orientation_count(self) -> int:
        """Return the number of orientations: `turns`, doubled if `mirror` is set."""
        return self.turns * (1 + self.mirror)


@lru_cache(maxsize=4096)
def _compute_digest(recipe: Recipe, weights: str) -> str:
    """Hash a later field only where it differs from its default, so that adding one renames no member."""
    fields = _FORMAT_1_FIELDS | recipe.model_dump(exclude_defaults=True).keys()
    return hashlib.sha256((recipe.model_dump_json(include=set(fields)) + weights).encode()).hexdigest()[:8]


class Architecture(BaseModel, frozen=True, extra="forbid"):
    """A timm model that timm does not list. `arguments` and `config` are JSON objects."""

    name: str = Field(pattern=r"^[\w.]+$")
    arguments: str
    config: str


class Candidate(BaseModel, frozen=True, extra="forbid"):
    colorization: str
    backbone: str
    recipe: Recipe
    seed: int
    weights: str = Field(default="", description="Digest of the file given with --weights, if any.")
    # The digest of the plug-in code that it uses, if any.
    code: str = Field(default="", exclude_if=lambda value: not value)
    architecture: Architecture | None = Field(default=None, exclude_if=lambda value: value is None)

    @property
    def backbone_stem(self) -> str:
        """Return the backbone's name in a form that is valid in a file name."""
        return re.sub(r"[^\w.-]", "_", self.backbone)

    @property
    def weights_key(self) -> str:
        """Return the key under which a run records the digest of the backbone's pretrained weights."""
        return f"weights/{self.backbone}{self.weights}"

    @property
    def variant(self) -> str:
        return f"{self.recipe.input_size}px-{_compute_digest(self.recipe, self.weights + self.code)}"

    @property
    def extractor_key(self) -> str:
        """Return a text that, with the colorization and the backbone, determines frozen features."""
        view_fields = self.recipe.model_dump(include={"orientation", "zoom"}, exclude_defaults=True)
        return (
            self.recipe.model_dump_json(include={*_EXTRACTOR_FIELDS, *view_fields}) + self.weights + self.code
        )

    @property
    def name(self) -> str:
        """Return a name that is unique to this candidate and valid in a file name."""
        return f"{self.colorization}-{self.backbone_stem}-{self.variant}-s{self.seed}"

    @property
    def members(self) -> dict[HeadName, str]:
        return {head: f"{self.name}-{head}" for head in self.recipe.heads}

    def describe(self) -> str:
        return f"{self.backbone} ({self.colorization}, {self.recipe.input_size} px)"

    def get_trial_seed(self, fold: int) -> int:
        return int.from_bytes(hashlib.sha256(f"{self.name}/{fold}".encode()).digest()[:7])
