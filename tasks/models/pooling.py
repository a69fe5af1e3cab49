"""Pooling a backbone's feature maps at several depths into one vector."""

from typing import Literal, NamedTuple

from torch import Tensor

# "final" is the backbone's usual output; "depth" is any other statistic of a whole map or image.
# A "covariate" block holds columns of the sheet.
type FeatureRole = Literal["final", "depth", "outlier", "covariate"]

DEPTH_COUNT = 4
_OUTLIER_EXPONENT = 6


class FeatureBlock(NamedTuple):
    """Consecutive columns of a feature vector that hold one statistic."""

    role: FeatureRole
    width: int


def select_stages(stage_count: int) -> list[int]:
    """Return stage indices: evenly spaced blocks of a transformer, or the last stages of a CNN."""
    step = max(1, stage_count // DEPTH_COUNT)
    return sorted(range(stage_count - 1, -1, -step)[:DEPTH_COUNT])


def pool_depths(
    images: Tensor, feature_maps: list[Tensor], class_tokens: list[Tensor]
) -> list[tuple[FeatureRole, Tensor]]:
    """Return float32 statistics (batch, width) with their roles. `class_tokens` is empty for a CNN.

    The channel statistics of `images` keep absolute intensity, which pretrained features largely ignore.
    """
    blocks: list[tuple[FeatureRole, Tensor]] = []
    for maps in [images, *feature_maps]:
        values = maps.float().flatten(2)  # (batch, channels, positions)
        mean = values.mean(2)
        squared_deviations = (values - mean[..., None]).square()
        is_final = maps is feature_maps[-1] and not class_tokens
        blocks += [
            ("final" if is_final else "depth", mean),
            ("depth", (squared_deviations.mean(2) + 1e-6).sqrt()),
        ]
        if maps is not images:
            # Positions far from the image's own mean dominate, so a small defect is not averaged away.
            weights = (_OUTLIER_EXPONENT * squared_deviations.mean(1).clamp(min=1e-12).log()).softmax(1)
            blocks.append(("outlier", (values * weights[:, None]).sum(2)))
    for token in class_tokens:
        blocks.append(("final" if token is class_tokens[-1] else "depth", token.float()))
    return blocks
