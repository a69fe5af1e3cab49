"""The results of `ensemble.guidance`, as run.json stores them."""

from pydantic import BaseModel

from ensemble.config import MetricName


class Confounder(BaseModel, frozen=True):
    """A column that predicts the label and that the features reveal, with a linear probe's scores."""

    column: str
    # On values that the probe was not trained on. None if the label or the groups leave no such split.
    unseen_score: float | None = None
    # The same with the column shuffled within each class. Such splits lose as many samples of each class.
    control_score: float | None = None

    @property
    def drop(self) -> float:
        if self.unseen_score is None or self.control_score is None:
            return 0
        return self.control_score - self.unseen_score


class Guidance(BaseModel, frozen=True):
    metric: MetricName  # Of these scores. A later selection may use another.
    confounders: tuple[Confounder, ...] = ()  # Largest drop first.
    learning_curve: tuple[tuple[int, float], ...] = ()  # The number of training samples, and the score.
