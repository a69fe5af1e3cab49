"""The options that describe a data layout, which several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

GroupsOption = Annotated[
    str | None,
    Option(
        metavar="REGEX|COLUMN",
        description="Keep samples in one fold if this part of their id, or this table column, is equal. "
        "By default it is inferred; 'none' turns that off.",
    ),
]
FramesOption = Annotated[
    Literal["lights", "channels"] | None,
    Option(description="The kind of frames in a stack. Lights share a scale; each channel has its own."),
]
StackOption = Annotated[
    str | None,
    Option(
        metavar="REGEX",
        description=r"Join files into one sample when this part of their names is equal, as in '(.+)_w\d'.",
    ),
]
SubfoldersOption = Annotated[
    Literal["frames", "images"] | None,
    Option(description="What a class's subdirectories contain: one sample's frames, or separate images."),
]
ExcludeOption = Annotated[
    list[str] | None,
    Option(
        metavar="GLOB", description="Omit matching files and directories, as in '*_mask.png'. Repeatable."
    ),
]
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
ImagesOption = Annotated[
    Path | None,
    Option(metavar="DIR", description="The image directory of a label table, if not the table's directory."),
]
PathColumnOption = Annotated[
    str | None,
    Option(metavar="NAME", description="The table column of paths or ids; a,b,c for one column per channel."),
]
LabelColumnOption = Annotated[
    str | None, Option(metavar="NAME", description="The table column of labels; a,b,c for one-hot columns.")
]
