"""The settings of a run: a preset or a TOML file, overridden by flags."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from ensemble.artifacts.reproduction import Reproduction
from ensemble.config import Method, MetricName, Selection
from search.config.space import Names, Space
from tasks.discovery.layout import Layout
from tasks.recipe import MAX_SIZE, Recipe
from tasks.runtime.errors import InputError

PRESET_DIRECTORY = Path(__file__).parents[1] / "presets"
ANY_BACKBONE = ""  # The key of a --weights FILE that names no backbone.
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _parse_duration(text: object) -> float:
    term_pattern = r"(\d+(?:\.\d+)?) *(s(?:ec)?|m(?:in)?|h|d) *"
    if not isinstance(text, str) or not re.fullmatch(f"(?:{term_pattern})+", text := text.strip().lower()):
        raise ValueError(f'{text!r} is not a duration; include a unit, as in "90s", "10m" or "1h30m"')
    return sum(float(number) * _UNIT_SECONDS[unit[0]] for number, unit in re.findall(term_pattern, text))


type Duration = Annotated[float, BeforeValidator(_parse_duration), Field(gt=0)]


class Settings(Layout):
    """The validated settings of a run. docs/settings.md describes each field."""

    colorizations: Names = ()
    backbones: Names = ()
    seeds: PositiveInt = 1
    recipe: dict[str, Any] = {}
    recipes: dict[str, dict[str, Any]] = {}
    epochs: PositiveInt | None = None
    size: int | None = Field(default=None, ge=16, le=MAX_SIZE)
    weights: dict[str, Path] = {}
    covariates: Names = ()

    budget: Duration | None = None
    space: Space = Space()
    folds: int | None = Field(default=None, ge=2)
    seed: NonNegativeInt = Field(default=0, lt=2**31)
    test_images: Path | None = None
    allow_removal: bool = False
    address: str | None = None
    gpus_per_trial: float | None = Field(default=None, ge=0, le=1)
    patience: Duration = 600.0

    metric: MetricName = "f1_macro"
    method: Method = "diverse"
    max_members: PositiveInt | None = None
    max_ms: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    distill: bool = False
    positive: str | None = None
    sensitivity: float | None = None
    specificity: float | None = None
    unit: str | None = None
    order: Names = ()
    unscored: Names = ()
    ensembles: dict[str, dict[str, PositiveInt]] = {}
    preset: str | None = None
    reproduce: Reproduction | None = None

    @field_validator("recipe")
    @classmethod
    def _convert_recipe_values(cls, recipe: dict[str, Any]) -> dict[str, Any]:
        """Return the values with the types of `Recipe`, since a search reads this table directly."""
        return Recipe.model_validate({"heads": ["ridge"]} | recipe).model_dump(include=set(recipe))

    @field_validator("unit")
    @classmethod
    def _normalize_unit(cls, unit: str | None) -> str | None:
        return None if unit in ("", "none") else unit

    @field_validator("address")
    @classmethod
    def _validate_address(cls, address: str | None) -> str | None:
        """Return None for "local": Ray would start a new instance, which must be the private one."""
        if address and "://" in address:
            raise ValueError('run the command on a node of the cluster, with "auto" or HOST:PORT')
        return None if address in ("", "local") else address

    @model_validator(mode="after")
    def _validate_recipes(self) -> Self:
        self.get_named_recipes(side=64)
        return self

    @model_validator(mode="after")
    def _validate_search_mode(self) -> Self:
        for name in "colorizations", "backbones", "seeds", "recipe", "recipes", "epochs", "size", "space":
            if self.reproduce and name in self.model_fields_set:
                raise ValueError(f"[reproduce] lists the candidates, so {name} has no effect. Remove it.")
        for name in "seeds", "recipes", "ensembles":
            if name in self.model_fields_set and not self.is_grid:
                flag = "--seeds" if name == "seeds" else f"[{name}]"
                raise ValueError(f"{flag} applies only to a grid. Add --colorizations or --backbones.")
        if "space" in self.model_fields_set and self.is_grid:
            raise ValueError(
                "[space] applies only to a budgeted search, but colorizations or backbones select a grid. "
                "Remove [space], or move them into it."
            )
        return self

    @property
    def is_grid(self) -> bool:
        return bool(self.colorizations or self.backbones or self.reproduce)

    @property
    def layout(self) -> Layout:
        return Layout(**{name: getattr(self, name) for name in Layout.model_fields})

    @property
    def selection(self) -> Selection:
        return Selection(**{name: getattr(self, name) for name in Selection.model_fields})

    @property
    def overrides(self) -> dict[str, Any]:
        """The values of --epochs and --size, which apply to every recipe."""
        return self.model_dump(include={"epochs", "size"}, exclude_none=True)

    def get_named_recipes(self, side: int) -> dict[str, Recipe]:
        """Return [recipe] merged with each [recipes.NAME], for samples about `side` px across."""
        default_size = min(max(32 * round(side / 32), 64), 224)
        return {
            name: Recipe.model_validate({"size": default_size} | self.recipe | changes | self.overrides)
            for name, changes in (self.recipes or {"": {}}).items()
        }

    def resolve_class_names(self, classes: tuple[str, ...]) -> tuple[Settings, list[str]]:
        """Return the settings with class names spelled as in `classes`, and notes on missing ones."""
        notes = []

        def match_class(name: str) -> list[str]:
            # "others" also matches "Foram_Images_Others", if no class has exactly that name.
            patterns = re.escape(name), f"(?i){re.escape(name)}", f"(?i).*[-_ ]{re.escape(name)}"
            for pattern in patterns[: None if self.preset else 2]:
                if (
                    len(
                        matches := [class_name for class_name in classes if re.fullmatch(pattern, class_name)]
                    )
                    == 1
                ):
                    return matches
            if not self.preset:
                raise InputError(
                    f"The settings name the class {name!r}; the data has {', '.join(classes)}. "
                    "Use one of these names."
                )
            notes.append(f"The preset names the class {name!r}, which the data lacks. It is ignored.")
            return []

        positive = match_class(self.positive) if self.positive else []
        unscored = tuple(match for name in self.unscored for match in match_class(name))
        if set(unscored) == set(classes):
            raise InputError(f"unscored={list(unscored)} excludes every class from the score. Remove one.")
        settings = self.model_copy(update={"positive": next(iter(positive), None), "unscored": unscored})
        settings.selection.check_classes(classes)
        return settings, notes


def read_settings(preset: str | None, config: Path | None, flags: Mapping[str, Any]) -> Settings:
    """Return the settings from `flags`, then the file, then RAY_ADDRESS, in order of precedence.

    A flag whose value is None was not given.
    """
    if preset and config:
        raise InputError(
            f"Give --preset or --config, not both. To modify a preset, copy it from {PRESET_DIRECTORY}."
        )
    presets = {file.stem: file for file in sorted(PRESET_DIRECTORY.glob("*.toml"))}
    if preset and preset.lower() not in presets:
        raise InputError(f"Unknown preset {preset!r}. Choose from {', '.join(presets)}.")
    file = presets[preset.lower()] if preset else config
    flag_values = {name: value for name, value in flags.items() if value is not None}
    try:
        file_values = tomllib.loads(file.read_text(encoding="utf-8-sig")) if file else {}
        if "preset" in file_values:
            raise InputError(
                f"preset in {file}: no such setting. Use --preset, or copy one from {PRESET_DIRECTORY}."
            )
        defaults = {"address": os.environ.get("RAY_ADDRESS"), "preset": preset}
        return Settings.model_validate(defaults | file_values | flag_values)
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it again with that encoding.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file} is not valid TOML: {error}") from error
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            source = f"--{key.replace('_', '-')}" if key in flag_values else f"{key} in {file}"
            if key == "address" and key not in file_values | flag_values:
                source = "RAY_ADDRESS"
            is_unknown = problem["type"] == "extra_forbidden"
            cause = "no such setting" if is_unknown else problem["msg"].removeprefix("Value error, ")
            problems.append(f"{source}: {cause}" if key else cause)
        raise InputError("\n".join(problems)) from error
