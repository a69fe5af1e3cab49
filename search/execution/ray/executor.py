"""An executor that runs each job as a Ray Tune trial."""

import io
import tempfile
from collections.abc import Generator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from pickle import PicklingError
from typing import Any

import ray
from ray import cloudpickle, tune
from ray.exceptions import RayActorError, RayTaskError
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.search import Searcher

from search.execution.base import JobSource, Nodes
from search.execution.ray.cluster import list_live_nodes
from search.execution.ray.patches import patch_tune
from search.execution.ray.worker import Worker
from search.jobs import JobError
from tasks.plugins import Plugins, list_plugin_modules
from tasks.runtime.errors import InputError


class TuneExecutor:
    """Needs a connection to Ray; see `connect_ray`."""

    can_train = True

    def list_nodes(self) -> Nodes:
        return list_live_nodes()

    def share_input(self, value: object) -> object:
        return ray.put(value)

    def share_plugins(self, plugins: Plugins) -> object:
        with ExitStack() as stack:
            for module in list_plugin_modules(plugins):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            try:
                return ray.put(plugins)
            except (TypeError, PicklingError) as error:
                raise InputError(
                    f"A plug-in uses an object that cannot be sent to a worker: {error.__cause__ or error}"
                ) from error

    def run_jobs(self, source: JobSource) -> None:
        errors: list[BaseException] = []
        with (
            patch_tune(),
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as storage_directory,
            redirect_stdout(io.StringIO()),
        ):
            tune.run(
                Worker,
                name="trials",
                search_alg=_JobSearcher(source, errors),
                callbacks=[_ResultCallback(source, errors)],
                stop=_DeadlineStopper(source, errors),
                num_samples=-1,
                reuse_actors=True,
                raise_on_failed_trial=False,
                checkpoint_at_end=False,
                storage_path=storage_directory,
                trial_dirname_creator=lambda trial: trial.trial_id,
                verbose=0,
            )
        if errors:
            raise errors[0]


class _TuneAdapter:
    """The base of the three classes through which Tune calls the job source."""

    def __init__(self, source: JobSource, errors: list[BaseException]) -> None:
        super().__init__()
        self.source = source
        self.errors = errors

    def __getstate__(self) -> dict[str, Any]:
        """Return no state: Tune pickles its searcher and callbacks into checkpoints that are never read."""
        return {}

    @contextmanager
    def capture_errors(self) -> Generator[None]:
        """Stop Tune on an exception. Raised inside Tune, a full disk would reach the user as a traceback."""
        try:
            yield
        except Exception as error:
            self.errors.append(error)


class _JobSearcher(_TuneAdapter, Searcher):
    def suggest(self, trial_id: str) -> Any:
        with self.capture_errors():
            if not self.errors and (request := self.source.request_job(trial_id)):
                return {"request": request}
        return None if self.source.has_pending_jobs() else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing: `_ResultCallback` has already passed the result on."""

    def save(self, checkpoint_path: str) -> None:
        raise NotImplementedError


class _ResultCallback(_TuneAdapter, tune.Callback):
    def on_trial_start(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self.source.on_job_start(trial.trial_id)

    def on_trial_result(
        self, iteration: int, trials: Any, trial: TuneTrial, result: Any, **info: Any
    ) -> None:
        with self.capture_errors():
            # Removed from the result, or Tune would keep every trial's weights in memory.
            self.source.on_job_complete(trial.trial_id, result.pop("job_result"))

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        with self.capture_errors():
            traceback = Path(trial.error_file).read_text(errors="replace") if trial.error_file else ""
            self.source.on_job_error(trial.trial_id, JobError(traceback, _is_worker_lost(trial)))

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        with self.capture_errors():
            self.source.poll()


class _DeadlineStopper(_TuneAdapter, tune.Stopper):
    def __call__(self, trial_id: str, result: Any) -> bool:
        return False

    def stop_all(self) -> bool:
        return bool(self.errors) or self.source.should_stop()


def _is_worker_lost(trial: TuneTrial) -> bool:
    """Return False if the worker's own code raised the trial's error. Tune wrote the file in this process."""
    if not trial.pickled_error_file:
        return True
    error = cloudpickle.loads(Path(trial.pickled_error_file).read_bytes())
    if isinstance(error, RayTaskError):
        return False
    return not (isinstance(error, RayActorError) and error.actor_init_failed)
