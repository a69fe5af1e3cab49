"""The color mode of images. A network trained on only grey or only color misclassifies the other mode."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal

from tasks.runtime.text import format_count, format_list

type ColorMode = Literal["grey", "color"]

_MAX_TRAINING_FRACTION = 0.01  # Of each class: too few samples in the other mode to learn that mode from.
_MAX_MISMATCH_FRACTION = 0.05  # Of new samples: a colour camera can produce an occasional grey tile.
_DESCRIPTIONS = {"grey": "grey", "color": "in colour"}


def fit_color_mode(modes: Sequence[ColorMode | None], labels: Sequence[str | None]) -> ColorMode | None:
    """Return the mode of the training data, or None if it has both. A blank sample's mode is None."""
    counts_by_class: dict[str | None, Counter[ColorMode]] = defaultdict(Counter)
    for mode, label in zip(modes, labels, strict=True):
        if mode:
            counts_by_class[label][mode] += 1
    learned_modes = {
        mode
        for counts in counts_by_class.values()
        for mode, count in counts.items()
        if count > _MAX_TRAINING_FRACTION * counts.total()
    }
    return learned_modes.pop() if len(learned_modes) == 1 else None


def find_color_mismatches(expected: ColorMode | None, modes: Sequence[ColorMode | None]) -> list[int]:
    """Return the indices of the samples that are neither blank nor in the `expected` mode."""
    return [index for index, mode in enumerate(modes) if expected and mode and mode != expected]


def format_color_mismatches(
    expected: ColorMode | None, modes: Sequence[ColorMode | None], ids: Sequence[str]
) -> list[str]:
    """Return one message that names the samples in another mode than `expected`, if there are any."""
    if not expected or not (indices := find_color_mismatches(expected, modes)):
        return []
    actual = _DESCRIPTIONS["color" if expected == "grey" else "grey"]
    return [
        f"The training images are {_DESCRIPTIONS[expected]}, but {format_count(len(indices), 'sample')} "
        f"{'is' if len(indices) == 1 else 'are'} {actual}: {format_list(ids[index] for index in indices)}."
    ]


def find_color_problems(
    expected: ColorMode | None, modes: Sequence[ColorMode | None], ids: Sequence[str]
) -> list[str]:
    """Return an error message if more than a few of the samples are in another mode than `expected`.

    `modes` may cover only the first of `ids`. The remaining samples are then assumed to match.
    """
    if len(find_color_mismatches(expected, modes)) <= _MAX_MISMATCH_FRACTION * (len(ids) - modes.count(None)):
        return []
    remedy = "Convert them to grey" if expected == "grey" else "Use the colour originals"
    return [
        f"{message} {remedy}, or train on images of both kinds."
        for message in format_color_mismatches(expected, modes, ids)
    ]
