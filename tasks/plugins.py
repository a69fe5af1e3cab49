"""Registering a user's colorization, backbone or head. docs/extending.md has an example of each.

A name has only letters, digits and underscores, and may not be a built-in one. A member stores a digest of
its plug-in's functions, with the helpers, constants and `partial` arguments that they use.
"""

import hashlib
import re
import runpy
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from tasks.backbones.pretrained import CUSTOM_BACKBONES, is_known_backbone
from tasks.colorizations.builtin import BUILTIN_COLORIZATIONS, COLORIZATIONS, Colorization
from tasks.heads.base import HeadParameters
from tasks.heads.registry import BUILTIN_HEADS, HEADS, CustomHead
from tasks.recipe import Candidate
from tasks.runtime.code_digest import CodeWalker
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger

ENTRY_POINT_GROUP = "ensemble_search.plugins"
_BYTECODE_PREFIX = f"py{sys.version_info.major}.{sys.version_info.minor}-"

type Plugins = dict[str, dict[str, Any]]  # Table → name → entry.

# By "table/name": the containers that were empty at registration. They are the plug-in's state, not its code.
_CACHES: dict[str, list[object]] = {}
_CODE_TABLES = "colorizations", "backbones", "heads"
_TABLES: Plugins = {
    "caches": _CACHES,
    "colorizations": COLORIZATIONS,
    "backbones": CUSTOM_BACKBONES,
    "heads": HEADS,
}
_BUILTIN_NAMES = {"colorizations": BUILTIN_COLORIZATIONS, "heads": BUILTIN_HEADS}


def register_colorization(name: str, colorize: Callable[[Tensor], Tensor], *, ordered: bool = True) -> None:
    """Add a function from (samples, frames, height, width) to (samples, planes, height, width), in 0..255.

    `ordered` is whether the order of the frames matters.
    """
    _check_name("colorization", name, is_taken=name in BUILTIN_COLORIZATIONS)
    _add_entry("colorizations", name, Colorization(colorize, ordered=ordered))


def register_backbone(name: str, create_module: Callable[[], nn.Module]) -> None:
    """Add a module that maps normalized images to (batch, features) or (batch, features, height, width)."""
    _check_name("backbone", name, is_taken=is_known_backbone(name) and name not in CUSTOM_BACKBONES)
    _add_entry("backbones", name, create_module)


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
    _add_entry("heads", name, CustomHead(fit, predict))


def _add_entry(table: str, name: str, entry: object) -> None:
    _TABLES[table][name] = entry
    # A cache stays one when the same function is registered again after it has been used.
    known_caches = [container for containers in _CACHES.values() for container in containers]
    _CACHES[f"{table}/{name}"] = CodeWalker(_list_values([entry]), known_caches).empty_containers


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
        _run_plugin(str(file), partial(_run_file, Path(file).resolve()))


def _run_file(path: Path) -> None:
    """Run `path` with its directory first on `sys.path`, as Python runs a script."""
    directory = str(path.parent)
    sys.path.insert(0, directory)
    try:
        runpy.run_path(str(path))
    finally:
        sys.path.remove(directory)
    if directory not in sys.path:
        sys.path.append(directory)  # For imports inside functions. There it cannot shadow a library.


@cache
def _load_entry_points() -> None:
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        _run_plugin(entry_point.value, partial(_load_entry_point, entry_point))


def _load_entry_point(entry_point: EntryPoint) -> None:
    loaded = entry_point.load()
    if entry_point.attr:
        loaded()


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


def _list_values(entries: Iterable[Any]) -> list[object]:
    """Return the functions and options that were registered as `entries`."""
    values: list[object] = []
    for entry in entries:
        values += vars(entry).values() if isinstance(entry, Colorization | CustomHead) else [entry]
    return values


def list_plugin_modules(plugins: Plugins) -> set[ModuleType]:
    """Return the top-level packages that `plugins` use, except the libraries that every worker has."""
    entries = [entry for table in _CODE_TABLES for entry in plugins[table].values()]
    return {sys.modules[name] for name in CodeWalker(_list_values(entries)).packages if name in sys.modules}


def compute_code_digest(colorization: str, backbone: str, heads: Iterable[str]) -> str:
    """Return a digest of the plug-in code behind these names, or "" if all of them are built in."""
    plugins = get_plugins()
    keys = [
        ("colorizations", colorization),
        ("backbones", backbone),
        *(("heads", head) for head in sorted(heads)),
    ]
    digests = [
        CodeWalker(_list_values([plugins[table][name]]), _CACHES.get(f"{table}/{name}", ())).digest
        for table, name in keys
        if name in plugins[table]
    ]
    if not digests:
        return ""
    return _BYTECODE_PREFIX + hashlib.sha256("".join(digests).encode()).hexdigest()[:12]


def install_plugins(plugins: Plugins) -> None:
    for table, entries in plugins.items():
        _TABLES[table].update(entries)


def check_registered(candidate: Candidate, path: Path, *, verify_code: bool = True) -> None:
    """Raise InputError if the member in `path` needs code that is missing or, with `verify_code`, edited."""
    is_known = {
        f"the colorization {candidate.colorization!r}": candidate.colorization in COLORIZATIONS,
        f"the backbone {candidate.backbone!r}": is_known_backbone(candidate.backbone),
    } | {f"the head {head!r}": head in HEADS for head in candidate.recipe.heads}
    if missing := [description for description, value in is_known.items() if not value]:
        raise InputError(
            f"{path} uses {' and '.join(missing)}, which this installation lacks. Install the plug-in, or "
            "pass its file with --plugin. If the run used no plug-in: Upgrade ensemble-search."
        )
    if not (verify_code and candidate.code):
        return
    if not candidate.code.startswith(_BYTECODE_PREFIX):
        logger.warning(
            f"{path} was trained with another Python version, so its plug-in code is not verified."
        )
    elif candidate.code != compute_code_digest(
        candidate.colorization, candidate.backbone, candidate.recipe.heads
    ):
        raise InputError(
            f"The plug-in code of {candidate.name} has changed since {path} was trained. Restore that "
            "version of the plug-in, or repeat the run with this one."
        )
