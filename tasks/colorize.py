"""`python -m tasks.colorize`: write the colorizations of one stack as PNG images."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tasks.runtime.cli import run_cli_and_exit
from tasks.runtime.errors import InputError
from tasks.runtime.messages import result_logger


def main(
    stack: Annotated[Path, typer.Argument(description="An image, a multi-page file or a frame directory.")],
    out: Annotated[Path, typer.Option(description="The output directory.")],
    colorizations: Annotated[str | None, typer.Option(description="Comma-separated names.")] = None,
    frames: Annotated[
        Literal["lights", "channels"] | None, typer.Option(description="What the frames are.")
    ] = None,
) -> None:
    """Write OUT/<colorization>.png at full size."""
    import imagecodecs
    import numpy as np

    from tasks.colorizations.builtin import (
        check_colorization,
        list_single_image_colorizations,
        render_first_view,
    )
    from tasks.data.dataset import read_stack
    from tasks.io.atomic import check_output, write_atomic
    from tasks.io.output_kinds import tag_png

    pixels, encoding = read_stack(stack)
    supported_names = list_single_image_colorizations(len(pixels))
    names = [name.strip() for name in colorizations.split(",")] if colorizations else supported_names
    for name in names:
        check_colorization(name, len(pixels))
        if name not in supported_names:
            raise InputError(
                f"--colorizations: {name!r} does not produce a single image. "
                f"Choose from {', '.join(supported_names)}."
            )
        path = out / f"{name}.png"
        if stack.resolve() in (path.resolve(), out.resolve()):
            raise InputError(f"{path} would replace an input or be read as a frame. Choose another --out.")
        check_output(path, "colorization")
    scaled_stacks = encoding.scale_pixels(pixels[None])
    for name in names:
        image = (
            render_first_view(name, scaled_stacks, (frames or encoding.kind) == "lights")[0]
            .round()
            .astype(np.uint8)
        )
        path = out / f"{name}.png"
        content = bytes(imagecodecs.png_encode(image.transpose(1, 2, 0).copy()))
        write_atomic(path, tag_png(content, "colorization"))
        result_logger.info(path)


if __name__ == "__main__":
    run_cli_and_exit(main)
