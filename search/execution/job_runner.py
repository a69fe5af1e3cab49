"""Running one job, in whichever process the executor chose."""

import time
from typing import Any

from search.jobs import Job, JobResult, Usage
from tasks.plugins import Plugins, install_plugins
from tasks.runtime.device import release_gpu_memory
from tasks.training.runner import TrialRunner


def run_job(runner: TrialRunner, job: Job, plugins: Plugins, *inputs: Any) -> JobResult:
    """Return the job's trials. `inputs` are the arguments of `TrialRunner.run_trials` after the folds."""
    install_plugins(plugins)
    started_at = time.monotonic()
    trials = []
    divergence = None
    try:
        trials = runner.run_trials(job.candidate, job.folds, *inputs)
    except FloatingPointError as error:
        # An exception would be retried, and with the same seed the job would diverge again.
        divergence = str(error)
    usage = Usage(time.monotonic() - started_at, runner.training_seconds, release_gpu_memory(runner.device))
    return JobResult(trials, usage, divergence, runner.eager_reason, runner.new_features)
