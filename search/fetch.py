"""`python -m search.fetch`: download pretrained weights in advance, for offline use."""

from typing import Annotated

import typer

from tasks.runtime.cli import run_cli_and_exit
from tasks.runtime.messages import result_logger


def main(
    backbones: Annotated[
        list[str] | None, typer.Argument(description="Default: all that a budgeted search may try.")
    ] = None,
) -> None:
    """Download the backbones' weights to the cache under $HF_HOME, which a search reads first."""
    from search.strategies.default_space import BACKBONES, LARGE_BACKBONES
    from search.strategies.portfolio import PORTFOLIO
    from tasks.backbones.pretrained import check_backbone, download_weights

    defaults = [*BACKBONES, *LARGE_BACKBONES, *(entry.backbone for entry in PORTFOLIO.frozen)]
    for backbone in dict.fromkeys(backbones or defaults):
        check_backbone(backbone)
        download_weights(backbone)
        result_logger.info(f"{backbone} is in the cache")


if __name__ == "__main__":
    run_cli_and_exit(main)
