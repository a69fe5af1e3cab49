"""A digest of a user's functions and of everything that they refer to.

It reads loaded bytecode, not source files: a notebook has none, and a file may have changed since its import.
Comments, docstrings, line numbers, and the names of files and modules do not affect it.
"""

import dis
import hashlib
import importlib
import importlib.util
import logging
import os
import random
import site
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

_LIBRARIES = {"tasks", "ensemble", "search", "torch", "torchvision", "timm", "numpy", "scipy", "sklearn"}
# Their values differ between processes that run the same code.
_OPAQUE_TYPES = logging.Logger, random.Random, np.random.Generator, torch.Generator, torch.device
_IGNORED_NAMES = {"__file__", "__name__"}


class CodeWalker:
    """Follows the user's code from `roots`. A library's functions and classes count only by their names."""

    def __init__(self, roots: Iterable[object], caches: Iterable[object] = ()) -> None:
        """Walk `roots`. The containers in `caches` count as empty, whatever they hold by now."""
        self.packages: set[str] = set()  # The top-level names of the user's modules.
        self.empty_containers: list[object] = []
        self._directories: set[str] = set()  # Of the user's files.
        self._visited: dict[int, tuple[object, str]] = {}  # Holds each object, so that its id stays unique.
        self._cache_ids = set(map(id, caches))
        roots = list(roots)
        self._root_packages = set(map(_get_defining_package, roots))
        self.digest = self._hash_value(roots)

    def _hash_value(self, value: Any) -> str:
        if isinstance(value, PurePath) or type(value) is str:
            # A path beside the plug-in moves with it.
            text = str(value)
            for directory in sorted(self._directories, reverse=True):
                text = text.removeprefix(directory)
            return repr(text)
        if value is None or type(value) in (bool, int, float, complex, bytes):
            return repr(value)
        if id(value) not in self._visited:
            self._visited[id(value)] = value, "cycle"
            parts = map(self._hash_value, self._list_parts(value))
            text = ",".join(sorted(parts) if isinstance(value, set | frozenset) else parts)
            self._visited[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
        return self._visited[id(value)][1]

    def _list_parts(self, value: Any) -> Iterable[object]:
        """Return the values that determine the behaviour of `value`."""
        if id(value) in self._cache_ids or (isinstance(value, list | dict | set) and not value):
            self.empty_containers.append(value)
            return []
        if type(value) in (list, tuple, set, frozenset):
            return list(value)
        match value:
            case dict():
                return list(value.items())
            case torch.Tensor():
                data = value.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8).numpy()
                return [str(value.dtype), tuple(value.shape), hashlib.sha256(data.data).digest()]
            case np.ndarray() if not value.dtype.hasobject:
                return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()]
            case CodeType():
                operations = [
                    (operation.opname, operation.argval) for operation in dis.get_instructions(value)
                ]
                return [value.co_varnames[: value.co_argcount], value.co_exceptiontable, *operations]
            case FunctionType():
                return self._list_function_parts(value)
            case type():
                return self._list_class_parts(value)
            case ModuleType():
                return [] if self._record_user_module(value.__name__) else [value.__name__]
            case property():
                return [value.fget, value.fset]
            case cached_property():
                return [value.func]
        return _list_instance_parts(value)

    def _list_function_parts(self, function: FunctionType) -> list[object]:
        code = function.__code__
        operations = list(_iterate_operations(code))
        # A variable that the function assigns is its state, not a constant.
        assigned = {item.argval for item in operations if item.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        closure = []
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is still empty.
                closure.append(None if name in assigned else cell.cell_contents)
        if not self._record_user_module(function.__globals__.get("__name__") or ""):
            return [function.__qualname__, closure]  # A decorator holds the user's function in its closure.
        if (directory := Path(code.co_filename).parent).parent != directory:
            self._directories.add(f"{directory.absolute()}")
        names = {item.argval for item in operations if item.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        variables = [function.__globals__.get(name) for name in sorted(names - assigned - _IGNORED_NAMES)]
        variables += [
            self._import_user_module(item.argval) for item in operations if item.opname == "IMPORT_NAME"
        ]
        attributes = sorted(
            {item.argval for item in operations if item.opcode in dis.hasname} - _IGNORED_NAMES
        )
        members = list(self._iterate_members([*variables, *closure], attributes, set()))
        return [code, function.__defaults__, function.__kwdefaults__, closure, variables, members]

    def _iterate_members(
        self, values: Iterable[object], names: list[str], seen: set[int]
    ) -> Iterator[object]:
        """Yield the attributes `names` of the user's modules among `values`, and of their submodules."""
        for value in values:
            if (
                isinstance(value, ModuleType)
                and id(value) not in seen
                and self._record_user_module(value.__name__)
            ):
                seen.add(id(value))
                members = [vars(value)[name] for name in names if name in vars(value)]
                yield from members
                yield from self._iterate_members(members, names, seen)

    def _list_class_parts(self, value: type) -> list[object]:
        if not self._record_user_module(value.__module__):
            return [value.__qualname__]
        members = [
            (name, member)
            for name, member in sorted(vars(value).items())
            if not name.startswith(("__", "_abc_"))
            or (isinstance(member, FunctionType) and "annotate" not in name)
        ]
        return [value.__bases__, members]

    def _import_user_module(self, name: str) -> ModuleType | None:
        """Return a module that a function imports when it is called, unless it is a library."""
        with suppress(ImportError, ValueError):
            if self._record_user_module(name):
                return importlib.import_module(name)
        return None

    def _record_user_module(self, name: str) -> bool:
        """Return whether the module `name` is the user's code, and if so add it to `packages`."""
        package = name.partition(".")[0]
        if package in _LIBRARIES or package in sys.stdlib_module_names:
            return False
        if package not in self._root_packages and _is_installed(package):
            return False
        self.packages.add(package)
        return True


def _get_defining_package(value: object) -> str:
    while isinstance(value, partial):
        value = value.func
    return (getattr(value, "__module__", None) or "").partition(".")[0]


def _is_installed(package: str) -> bool:
    try:
        spec = importlib.util.find_spec(package)
    except ImportError, ValueError:
        return False
    locations = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    roots = tuple(root + os.sep for root in (*site.getsitepackages(), site.getusersitepackages()))
    return any(location.startswith(roots) for location in locations)


def _iterate_operations(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code` and of the functions that it defines."""
    for operation in dis.get_instructions(code):
        yield operation
        if isinstance(operation.argval, CodeType):
            yield from _iterate_operations(operation.argval)


def _list_instance_parts(value: Any) -> list[object]:
    """Return the type and the state of `value`, as pickle would store it."""
    if isinstance(value, _OPAQUE_TYPES):
        return [type(value)]
    with suppress(Exception):  # A user's `__getattr__` can raise any type.
        return [value.__wrapped__]
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # Such as a lock or an open file.
        return [type(value)]
    if isinstance(reduced, str):
        return [reduced]
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced)]
