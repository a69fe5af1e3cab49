"""Temporary changes to attributes and environment variables, which are restored on exit."""

import os
from collections.abc import Generator, Mapping
from contextlib import ExitStack, contextmanager


@contextmanager
def replace_attributes(target: object, **values: object) -> Generator[None]:
    """Set attributes of the module, class or instance `target` for the duration of the block.

    Raises AttributeError if `target` lacks one, as after Ray has renamed a private attribute.
    """
    with ExitStack() as stack:
        for name, value in values.items():
            getattr(target, name)
            originals = dict(vars(target))
            setattr(target, name, value)
            if name in originals:
                stack.callback(setattr, target, name, originals[name])
            else:  # The attribute is inherited.
                stack.callback(delattr, target, name)
        yield


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Generator[None]:
    """Set `variables` for the duration of the block, and then undo every change to `os.environ`."""
    original = dict(os.environ)
    try:
        os.environ.update(variables)
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)
