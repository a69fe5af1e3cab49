"""Running one job, in whichever process the executor chose."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from search.jobs import ExtractJob, FineTuneJob, FitHeadsJob, Job, JobResult, Usage
from tasks.colorizations.builtin import colorize_dataset
from tasks.plugins import install_plugins
from tasks.runtime.device import release_gpu_memory
from tasks.runtime.heartbeat import Heartbeat
from tasks.training.rescoring import rescore_trial
from tasks.training.runner import TrialRunner


def run_job(runner: TrialRunner, job: Job, inputs: Mapping[str, Any], heartbeat: Heartbeat) -> JobResult:
    """Return the result of `job`. `inputs` are those of `JobInputs.share_inputs`."""
    install_plugins(inputs["plugins"])
    started_at = time.monotonic()
    try:
        result = _compute_result(runner, job, inputs, heartbeat)
    except FloatingPointError as error:
        # An exception would be retried, and with the same seed the job would diverge again.
        result = JobResult(divergence=str(error))
    seconds = time.monotonic() - started_at
    return replace(
        result, usage=Usage(seconds, result.usage.training_seconds, release_gpu_memory(runner.device))
    )


def _compute_result(
    runner: TrialRunner, job: Job, inputs: Mapping[str, Any], heartbeat: Heartbeat
) -> JobResult:
    candidate = job.candidate
    split = inputs["split"]
    match job:
        case ExtractJob():
            channels = colorize_dataset(candidate.colorization, inputs["stacks"], inputs["encoding"])
            features = runner.extract_features(
                candidate, channels, inputs["pretrained"], heartbeat, is_test=job.is_test
            )
            return JobResult(features=features)
        case FitHeadsJob():
            arguments = inputs["features"], inputs["channel_count"], inputs["pretrained"]
            return JobResult(runner.fit_heads(candidate, job.folds, split, *arguments, heartbeat))
        case FineTuneJob(is_trained=True):
            trial = rescore_trial(
                candidate, job.fold, split, inputs["stored"], inputs.get("channels"), runner.device, heartbeat
            )
            return JobResult([trial])
        case FineTuneJob():
            trial = runner.train_fold(
                candidate, job.fold, split, inputs["channels"], inputs["pretrained"], heartbeat
            )
            result = JobResult([trial], Usage(0, runner.training_seconds), eager_reason=runner.eager_reason)
            if "test_channels" not in inputs:
                return result
            return replace(result, features=runner.extract_tuned_features(inputs["test_channels"], heartbeat))
