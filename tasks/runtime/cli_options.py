"""The options that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

DeviceOption = Annotated[
    str | None, Option(description="cpu, cuda or cuda:INDEX. Default: a usable GPU, or else the CPU.")
]
PluginOption = Annotated[
    list[Path] | None,
    Option(
        metavar="FILE.py",
        description="Run this file, which registers a colorization, backbone or head. Repeatable.",
    ),
]
UnitOption = Annotated[
    str | None,
    Option(
        metavar="REGEX|COLUMN",
        description="Make one prediction for all samples with the same value, such as a patient. "
        "'none' turns that off.",
    ),
]
PositiveOption = Annotated[
    str | None, Option(metavar="CLASS", description="Give the sensitivity and specificity of this class.")
]
TargetRateOption = Annotated[
    float | None, Option(metavar="RATE", description="Set the threshold of --positive for this rate.")
]
OrderOption = Annotated[
    str | None,
    Option(metavar="A,B", description="The classes' order, for kappa. Default: by their numbers."),
]


def _create_option(option_type: Any, metavar: str | None, description: str) -> Any:
    return Annotated[option_type | None, Option(metavar=metavar, description=description)]


# One for each field of `tasks.discovery.layout.Layout`.
_LAYOUT_OPTIONS = {
    "labels": _create_option(
        str, "REGEX|COLUMN", "The class is this part of each path, or this sheet column as it is written."
    ),
    "groups": _create_option(
        str,
        "REGEX|COLUMN",
        "Keep samples in one fold if this part of their id, or this sheet column, is equal. "
        "By default it is inferred; 'none' turns that off.",
    ),
    "test_split": _create_option(
        str, "NAME|COLUMN=VALUE", "The split to test on; all others are trained on. 'none' trains on all."
    ),
    "frames": _create_option(
        Literal["lights", "channels"],
        None,
        "The kind of frames in a stack. Lights share a scale; each channel has its own.",
    ),
    "channels": _create_option(str, "A,B", "The names of a sample's files or columns to use, in this order."),
    "stack": _create_option(
        str, "REGEX", r"Join files into one sample when this part of their names is equal, as in '(.+)_w\d'."
    ),
    "subfolders": _create_option(
        Literal["frames", "images"],
        None,
        "What a class's subdirectories contain: one sample's frames, or separate images.",
    ),
    "images": _create_option(Path, "DIR", "The image directory of a sheet, if not the sheet's directory."),
    "path_column": _create_option(
        str, "NAME", "The sheet's column of paths or ids; a,b,c for one column per channel."
    ),
    "label_column": _create_option(str, "NAME", "The sheet's column of labels; a,b,c for one-hot columns."),
    "where": _create_option(
        list[str], "COLUMN=VALUE", "Use only these rows of a sheet; != omits rows. Repeatable."
    ),
    "exclude": _create_option(
        list[str], "GLOB", "Omit matching files and directories, as in '*_mask.png'. Repeatable."
    ),
}
_TRAINING_OPTIONS = ("groups", "test_split", "frames")


def add_layout_options[F: Callable[..., None]](*, is_training: bool) -> Callable[[F], F]:
    """Return a decorator that declares the layout options as the `**layout_options` of a command."""

    def decorate(command: F) -> F:
        signature = inspect.signature(command)
        *parameters, keywords = signature.parameters.values()
        options = {
            name: option
            for name, option in _LAYOUT_OPTIONS.items()
            if is_training or name not in _TRAINING_OPTIONS
        }
        parameters += [
            keywords.replace(name=name, kind=keywords.KEYWORD_ONLY, default=None, annotation=option)
            for name, option in options.items()
        ]
        command.__annotations__ |= options
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return decorate
