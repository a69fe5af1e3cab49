"""A worker whose trials take no time, which leaves only the overhead of the driver and Ray."""

import numpy as np

from search.execution.ray.worker import Worker
from search.jobs import JobResult
from tasks.models.checkpoint import serialize_checkpoint
from tasks.training.trial import Trial


class TrivialWorker(Worker):
    """Its logits are noisy labels that depend only on the trial."""

    def create_runner(self, allocation):
        pass

    def run_job(self, job, inputs, heartbeat):
        split = inputs["split"]
        targets = np.eye(split.class_count)[split.labels[split.folds == job.fold]]
        logits = (
            np.random.default_rng(job.candidate.get_trial_seed(job.fold)).normal(targets).astype(np.float32)
        )
        return JobResult([Trial(job.fold, {"linear": logits}, serialize_checkpoint(job.candidate, {}))])
