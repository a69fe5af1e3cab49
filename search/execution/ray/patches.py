"""Two changes to private parts of Ray Tune. pyproject.toml restricts Ray to one minor version for them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import ray
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial

from search.execution.ray.overrides import replace_attributes

_reuse_cached_actor = TuneController._maybe_reuse_cached_actor
_clean_up_trials: Callable[[Any], None] = TuneController._cleanup_trials


def _reuse_actor_unless_starting(controller: Any, trial: Trial) -> bool:
    """Give a free actor to a trial that has none, in preference to one whose actor is starting.

    Tune gives it to the oldest pending trial and kills the actor that this trial was waiting for. While
    trials are shorter than an actor's start-up, a node that joins late would never train.
    """
    live_actors = controller._actor_manager._live_actors_to_ray_actors_resources
    if trial in controller._resetting_trials or controller._trial_to_actor.get(trial) not in live_actors:
        return _reuse_cached_actor(controller, trial)
    pending_trials = controller._resources_to_pending_trials[trial.placement_group_factory]
    unplaced = [other for other in pending_trials if controller._trial_to_actor.get(other) not in live_actors]
    if not unplaced:
        return _reuse_cached_actor(controller, trial)  # The run's last trials need not wait for a start-up.
    oldest = min(unplaced, key=lambda other: int(other.experiment_tag.partition("_")[0]))
    if oldest in controller._staged_trials:  # Otherwise it takes the free actor when it is staged.
        _reuse_cached_actor(controller, oldest)
    return False


def _kill_actors_and_clean_up(controller: Any) -> None:
    """End running trials at once. Tune would wait for them past the deadline, and discard their results."""
    for actor, _ in controller._actor_manager._live_actors_to_ray_actors_resources.values():
        ray.kill(actor)
    _clean_up_trials(controller)


def patch_tune() -> AbstractContextManager[Any]:
    return replace_attributes(
        TuneController,
        _maybe_reuse_cached_actor=_reuse_actor_unless_starting,
        _cleanup_trials=_kill_actors_and_clean_up,
    )
