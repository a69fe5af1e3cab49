"""Selection settings. This module has no slow imports, since `--help` loads it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

# Plain aliases, not `type` statements, so that `typing.get_args` and Typer see the choices.
MetricName = Literal["f1_macro", "accuracy", "balanced_accuracy", "mcc", "log_loss", "roc_auc"]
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

    def remove_latency_limit(self) -> Selection:
        """Return a copy without `max_ms`, for a running search: latency is measured at its end."""
        return self.model_copy(update={"max_ms": None})
