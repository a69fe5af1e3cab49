"""Selection settings. This module has no slow imports, since `--help` loads it."""

import re
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from tasks.runtime.errors import InputError
from tasks.runtime.text import format_list

# Plain aliases, not `type` statements, so that `typing.get_args` and Typer see the choices.
MetricName = Literal["f1_macro", "accuracy", "balanced_accuracy", "mcc", "log_loss", "roc_auc", "kappa"]
Baseline = Literal["best_single", "average_all", "top_5", "greedy"]
Method = Literal["diverse", Baseline]


class Selection(BaseModel):
    """Settings of member selection. `unscored` lists the classes excluded from macro averages."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    method: Method = "diverse"
    metric: MetricName = "f1_macro"
    max_members: PositiveInt | None = None
    max_ms: PositiveFloat | None = None  # Latency limit per sample.
    unscored: tuple[str, ...] = ()
    order: tuple[str, ...] = ()  # Of the classes, for kappa.
    unit: str | None = None  # A column or a pattern. Samples with the same value get one prediction.
    positive: str | None = None
    # The target for `positive`, from which its threshold follows.
    sensitivity: float | None = None
    specificity: float | None = None

    def check_classes(self, classes: Sequence[str]) -> None:
        """Raise InputError unless the settings are consistent with each other and with `classes`."""
        if self.metric == "kappa" or self.order:
            order_classes(classes, self.order)
        if self.sensitivity is not None and self.specificity is not None:
            raise InputError("--sensitivity and --specificity both set the threshold. Give one of them.")
        class_list = format_list(classes, 20)
        for name, rate in ("sensitivity", self.sensitivity), ("specificity", self.specificity):
            if rate is not None and not 0 < rate <= 1:
                raise InputError(f"--{name} is {rate:g}. Give a rate above 0 and at most 1, such as 0.95.")
            if rate is not None and self.positive is None:
                raise InputError(f"--{name} needs --positive with one of the classes {class_list}.")
        if self.positive is not None and self.positive not in classes:
            raise InputError(f"--positive is {self.positive!r}; expected one of {class_list}.")

    def remove_latency_limit(self) -> Selection:
        """Return a copy without `max_ms`, for a running search: latency is measured at its end."""
        return self.model_copy(update={"max_ms": None})


def order_classes(classes: Sequence[str], order: Sequence[str]) -> Sequence[str]:
    """Return `order`, or else the classes sorted by the numbers in their names. Words imply no order."""
    if order and sorted(order) != sorted(classes):
        raise InputError(
            f"--order is {','.join(order)}; expected each class once: {format_list(classes, 20)}."
        )
    if order or len(classes) < 3:
        return order or classes
    numbers = {name: tuple(map(float, re.findall(r"(?:^-)?\d+(?:\.\d+)?", name))) for name in classes}
    if not all(numbers.values()) or len(set(numbers.values())) < len(classes):
        raise InputError(
            f"--metric kappa needs the order of the classes {format_list(classes, 20)}. "
            "List them from lowest to highest: --order A,B,C."
        )
    return sorted(classes, key=numbers.__getitem__)
