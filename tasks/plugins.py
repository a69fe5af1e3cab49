"""Registering a user's colorization, backbone or head. docs/extending.md has an example of each."""

import re
import runpy
import sys
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from functools import cache, partial
from importlib.metadata import entry_points
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from tasks.backbone_names import SHORT_NAMES
from tasks.colorizations.builtin import BUILTIN_COLORIZATIONS, COLORIZATIONS, Colorization
from tasks.heads.base import HeadParameters
from tasks.heads.registry import BUILTIN_HEADS, HEADS, CustomHead
from tasks.pretrained import CUSTOM_BACKBONES, is_known_backbone
from tasks.recipe import Candidate
from tasks.runtime.errors import InputError

ENTRY_POINT_GROUP = "ensemble_search.plugins"
_INSTALLED_PACKAGES = {"tasks", "torch", "torchvision", "timm", "numpy", "scipy", "sklearn"}

type Plugins = dict[str, dict[str, Any]]  # Table → name → entry.

_TABLES: Plugins = {
    "colorizations": COLORIZATIONS,
    "backbones": CUSTOM_BACKBONES,
    "short names": SHORT_NAMES,
    "heads": HEADS,
}
_BUILTIN_NAMES = {"colorizations": BUILTIN_COLORIZATIONS, "heads": BUILTIN_HEADS}


def register_colorization(name: str, colorize: Callable[[Tensor], Tensor], *, ordered: bool = True) -> None:
    """Add a function from (samples, frames, height, width) to (samples, planes, height, width), in 0..255.

    `ordered` is whether the order of the frames matters.
    """
    _check_name("colorization", name, is_taken=name in BUILTIN_COLORIZATIONS)
    COLORIZATIONS[name] = Colorization(colorize, ordered=ordered)


def register_backbone(name: str, create_module: Callable[[], nn.Module]) -> None:
    """Add a module that maps normalized images to (batch, features) or (batch, features, height, width)."""
    _check_name("backbone", name, is_taken=is_known_backbone(name) and name not in CUSTOM_BACKBONES)
    CUSTOM_BACKBONES[name] = create_module


def register_head(
    name: str,
    fit: Callable[[Tensor, Tensor, Tensor], HeadParameters],
    predict: Callable[[HeadParameters, Tensor], Tensor],
) -> None:
    """Add a head.

    `fit` takes features (samples, features), labels (samples,) and weights (classes,), and returns named
    tensors. `predict` takes those and features, and returns logits (samples, classes).
    """
    is_builtin = name in BUILTIN_HEADS
    _check_name("head", name, is_taken=is_builtin or name == "reference" or name.endswith("_features"))
    HEADS[name] = CustomHead(fit, predict)


def _check_name(kind: str, name: str, *, is_taken: bool) -> None:
    if is_taken or not re.fullmatch(r"\w+", name, re.ASCII):
        cause = "is reserved" if is_taken else "must have only letters, digits and underscores"
        raise InputError(f"The {kind} name {name!r} {cause}. Choose another.")


def load_plugins(files: Iterable[str | PathLike[str]] = ()) -> None:
    """Import the installed plug-ins once, and run each of `files`."""
    _load_entry_points()
    for file in files:
        if not Path(file).is_file():
            raise InputError(f"The plug-in {file} does not exist. Give a Python file.")
        _run_plugin(str(file), partial(runpy.run_path, str(file)))


@cache
def _load_entry_points() -> None:
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        _run_plugin(entry_point.value, entry_point.load)


def _run_plugin(name: str, load: Callable[[], object]) -> None:
    try:
        load()
    except InputError:
        raise
    except Exception as error:  # The user's code can raise any type.
        raise InputError(f"The plug-in {name} failed to load: {type(error).__name__}: {error}") from error


def get_plugins() -> Plugins:
    """Return the entries that a user may have added, for `install_plugins` in a worker."""
    return {
        table: {name: entry for name, entry in entries.items() if name not in _BUILTIN_NAMES.get(table, ())}
        for table, entries in _TABLES.items()
    }


def list_plugin_modules(plugins: Plugins) -> set[ModuleType]:
    """Return the top-level packages that define `plugins`, except those that every worker has."""
    functions = [
        value
        for entries in plugins.values()
        for entry in entries.values()
        for value in (vars(entry).values() if is_dataclass(entry) else [entry])
    ]
    names = {(getattr(function, "__module__", None) or "").partition(".")[0] for function in functions}
    return {
        sys.modules[name]
        for name in names - _INSTALLED_PACKAGES - sys.stdlib_module_names
        if name in sys.modules
    }


def install_plugins(plugins: Plugins) -> None:
    for table, entries in plugins.items():
        _TABLES[table].update(entries)


def check_registered(candidate: Candidate, path: Path) -> None:
    """Raise InputError if the candidate that is stored in `path` needs code that is not registered."""
    is_known = {
        f"the colorization {candidate.colorization!r}": candidate.colorization in COLORIZATIONS,
        f"the backbone {candidate.backbone!r}": is_known_backbone(candidate.backbone),
    } | {f"the head {head!r}": head in HEADS for head in candidate.recipe.heads}
    if missing := [description for description, value in is_known.items() if not value]:
        raise InputError(
            f"{path} uses {' and '.join(missing)}, which this installation lacks. Install the plug-in, or "
            "pass its file with --plugin. If the run used no plug-in: Upgrade ensemble-search."
        )
