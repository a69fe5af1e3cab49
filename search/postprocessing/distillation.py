"""Distillation: a small network is trained on the ensemble's out-of-fold probabilities, and bundled."""

from pathlib import Path

import psutil
import torch

from ensemble.artifacts.bundle import check_replaceable, write_bundle
from ensemble.artifacts.fingerprints import read_training_fingerprints
from ensemble.artifacts.paths import ENSEMBLE_FILE, STUDENT_DIRECTORY
from ensemble.artifacts.run_record import read_run_record
from ensemble.artifacts.schema import (
    Ensemble,
    Fusion,
    Member,
    Student,
    Timing,
    get_candidate_name,
    write_ensemble,
)
from ensemble.artifacts.student_versions import read_matching_student
from ensemble.inference.classifier import Classifier
from ensemble.pool.pool import Pool
from ensemble.report.console import format_test_score, list_test_caveats
from ensemble.scoring.fusion import fuse_logits
from search.config.settings import Settings
from search.postprocessing.holdout import score_test
from search.postprocessing.latency import LatencyProfiler
from search.postprocessing.student import design_student
from search.storage.backbone_store import BackboneStore
from search.storage.run_directory import RunDirectory
from tasks.backbones.pretrained import Weights, convert_to_half
from tasks.colorizations.builtin import colorize_dataset
from tasks.data.dataset import Dataset
from tasks.models.checkpoint import get_trial_weights_path, read_candidate, serialize_checkpoint
from tasks.models.network import Network
from tasks.models.reference import MAX_REFERENCE_COUNT, compute_embeddings, create_reference
from tasks.recipe import Candidate
from tasks.runtime.device import as_tensor, move_to_device_if_fits
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger, result_logger
from tasks.runtime.resources import get_core_count
from tasks.training.fitting import compute_class_weights, flatten_parameters
from tasks.training.trainer import Trainer

_STUDENT_FOLD = 0  # The student has one model, and a bundle numbers its models as folds.


def distill_ensemble(
    run_directory: RunDirectory,
    pool: Pool,
    teacher: Ensemble,
    settings: Settings,
    backbone_store: BackboneStore,
    profiler: LatencyProfiler,
    test: Dataset | None,
) -> None:
    """Train the student of `teacher`, unless it is already stored, and report its latency and score."""
    student_directory = run_directory.path / STUDENT_DIRECTORY
    student = read_matching_student(teacher, student_directory)
    if not student or not _is_intact(student, student_directory):
        check_replaceable(student_directory)
        candidate = design_student(
            teacher, run_directory.list_complete_candidates(), settings, backbone_store, profiler
        )
        logger.info(f"Distilling into {candidate.name}, for {candidate.recipe.epochs} epochs")
        weights = _train_student(candidate, pool, teacher, run_directory, backbone_store, profiler.device)
        student = _write_student(run_directory, candidate, weights, teacher, profiler)
    if test:
        classifier = Classifier(student_directory, profiler.device)
        student = student.model_copy(update=score_test(classifier, classifier.classify_dataset(test)))
        write_ensemble(student_directory / ENSEMBLE_FILE, student)
    _print_comparison(run_directory, student, teacher)


def _is_intact(student: Student, student_directory: Path) -> bool:
    try:
        read_candidate(
            get_trial_weights_path(
                student_directory, get_candidate_name(student.members[0].name), _STUDENT_FOLD
            )
        )
    except InputError:
        return False
    return True


def _train_student(
    candidate: Candidate,
    pool: Pool,
    teacher: Ensemble,
    run_directory: RunDirectory,
    backbone_store: BackboneStore,
    device: torch.device,
) -> Weights:
    """Return the student's trained weights. `pool` and the dataset have the same row order."""
    dataset = run_directory.data.dataset
    recipe = candidate.recipe
    class_count = len(pool.classes)
    logits = pool.use_refit_logits().get_member_logits(member.name for member in teacher.members)
    targets = as_tensor(fuse_logits(teacher.members, logits, teacher.calibration))
    labels = as_tensor(pool.labels).long()
    stacks = dataset.read_stacks(recipe.shape)
    channels = move_to_device_if_fits(
        colorize_dataset(candidate.colorization, stacks, dataset.encoding), device
    )
    network = Network(
        candidate, channels.shape[1], class_count, backbone_store.pretrained[candidate.backbone]
    )
    sample_weights = compute_class_weights(labels, class_count, recipe.balance)[labels]
    caller_thread_count = torch.get_num_threads()
    # `ray exec` limits a driver to one thread, and two threads on one physical core only contend.
    torch.set_num_threads(min(get_core_count(), psutil.cpu_count(logical=False) or 1))
    try:
        trainer = Trainer(network, channels, device)
        seed = candidate.get_trial_seed(_STUDENT_FOLD)
        trainer.fit(channels, targets, torch.arange(len(labels)), sample_weights, seed)
    finally:
        torch.set_num_threads(caller_thread_count)
    rows = torch.arange(min(len(labels), MAX_REFERENCE_COUNT))
    embeddings = compute_embeddings(network.extract_features(channels, rows))
    reference = create_reference(embeddings, rows, as_tensor(run_directory.split.units))
    return convert_to_half(network.state_dict()) | flatten_parameters(reference)


def _write_student(
    run_directory: RunDirectory,
    candidate: Candidate,
    weights: Weights,
    teacher: Ensemble,
    profiler: LatencyProfiler,
) -> Student:
    latency_ms = profiler.measure_latency_ms(candidate, fold_count=1)
    student_directory = run_directory.path / STUDENT_DIRECTORY
    student = Student(
        **teacher.model_dump(include=set(Fusion.model_fields) - {"members", "calibration"}),
        # Its targets were calibrated, and no held-out sample remains for recalibration.
        members=(Member(name=candidate.members["linear"], weight=1, temperature=1),),
        calibration=1,
        teacher=teacher,
        ms=latency_ms,
    )
    timing = Timing(device=profiler.device_name, ms={candidate.name: latency_ms})
    record = run_directory.record.model_copy(update={"folds": (_STUDENT_FOLD,), "timing": timing})
    files = {
        get_trial_weights_path(student_directory, candidate.name, _STUDENT_FOLD).name: serialize_checkpoint(
            candidate, weights
        )
    }
    write_bundle(student_directory, record, student, files, read_training_fingerprints(run_directory.path))
    return student


def _print_comparison(run_directory: RunDirectory, student: Student, teacher: Ensemble) -> None:
    student_timing = read_run_record(run_directory.path / STUDENT_DIRECTORY).timing
    teacher_timing = run_directory.record.timing
    assert student_timing
    assert teacher_timing
    assert teacher.ms
    latency_text = (
        f"It takes {student.ms:g} ms a sample on {student_timing.device}, and the ensemble {teacher.ms:g} ms"
    )
    if student_timing.device == teacher_timing.device:
        latency_text += f": {teacher.ms / student.ms:.1f} times as fast."
    else:
        latency_text += f" on {teacher_timing.device}."
    if student.test:
        teacher_text = f"; the ensemble has {teacher.test.score:.3f}" if teacher.test else ""
        score_text = f"{format_test_score(student, student.test)}{teacher_text}."
    else:
        score_text = (
            "Its score is unmeasured: it was trained on every training sample. Give --test to score it."
        )
    score_text = "\n".join([score_text, *list_test_caveats(student)])
    result_logger.info(
        f"\nThe distilled network is in {run_directory.store.location}/{STUDENT_DIRECTORY}\n"
        f"{latency_text}\n{score_text}"
    )
