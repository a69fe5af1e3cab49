"""Sampling points of the search space, at random or by Optuna's tree-structured Parzen estimator."""

from collections.abc import Generator
from contextlib import contextmanager, suppress
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from search.config.space import Space

type Parameters = dict[str, Any]  # One value for each key of `get_distributions`.


def get_distributions(space: Space) -> dict[str, BaseDistribution]:
    choices: dict[str, Any] = {
        "colorization": space.colorizations,
        "backbone": space.backbones,
        "size": space.sizes,
    }
    choices |= {name: getattr(space, name) for name in ("drop_stages", "turns", "mirror", "wobble", "shift")}
    return {name: CategoricalDistribution(values) for name, values in choices.items()} | {
        "epochs": IntDistribution(*space.epochs, log=True),
        "rate_factor": FloatDistribution(*space.rate_factor, log=True),
    }


class ParameterSampler:
    def __init__(self, space: Space, seed: int) -> None:
        self._distributions = get_distributions(space)
        # The search's random points replace the estimator's usual random start.
        estimator = optuna.samplers.TPESampler(seed=seed, n_startup_trials=2)
        with _suppress_optuna_messages():
            self.adaptive_study = optuna.create_study(direction="maximize", sampler=estimator)
            self._random_study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))

    def ask(self, *, is_adaptive: bool) -> Parameters:
        """Return a point. One that is not adaptive is random, and so independent of the labels."""
        study = self.adaptive_study if is_adaptive else self._random_study
        trial = study.ask(self._distributions)
        # The trained candidate may have fewer epochs than this point, so `tell` adds a separate trial.
        with _suppress_optuna_messages():
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
        return trial.params

    def tell(self, parameters: Parameters, value: float) -> None:
        with suppress(ValueError):  # An earlier command on the run may have had another space.
            self.adaptive_study.add_trial(
                optuna.create_trial(params=parameters, distributions=self._distributions, value=value)
            )


@contextmanager
def _suppress_optuna_messages() -> Generator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
