"""The console summary of a selection: the estimate, its baselines and its caveats."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ensemble.arrays import Ints
from ensemble.artifacts.run_record import RunRecord
from ensemble.artifacts.schema import Ensemble, Estimate, Fusion, Rates, Student, TestScore
from ensemble.config import order_classes
from ensemble.pool.pool import Pool
from ensemble.pool.units import merge_units
from ensemble.report.findings import Finding
from ensemble.scoring.confusion import unpack_confusion
from ensemble.scoring.metrics import METRICS, get_metric
from ensemble.selection.splits import iter_splits
from tasks.grouping.record import Grouping
from tasks.runtime.messages import result_logger
from tasks.runtime.text import format_count, format_list

_MAX_LISTED_MEMBERS = 5


def print_summary(
    ensemble: Ensemble, pool: Pool, record: RunRecord | None = None, findings: Sequence[Finding] = ()
) -> None:
    """Print the scores, then what undermines them, and after an empty line the details."""
    pool = merge_units(pool, ensemble.unit)
    lines = [f"{METRICS[ensemble.metric].title}, cross-validated: {format_estimate(ensemble.estimate)}"]
    if ensemble.test:
        lines.append(format_test_score(ensemble, ensemble.test))
    if ensemble.threshold is not None:
        lines.append(format_threshold(ensemble))
    if ensemble.rates:
        lines.append(_format_rates(ensemble.rates, f"for {ensemble.positive}, cross-validated"))
    if ensemble.test:
        lines += list_class_scores(ensemble, ensemble.test, "on the test data")
    lines += list_warnings(ensemble, pool, record, findings)
    lines += ["", *iter_notes(ensemble, pool, record)]
    if len(ensemble.fold_scores) > 1:
        lines.append(f"By fold: {format_list((f'{score:.3f}' for score in ensemble.fold_scores), 10)}")
    limit_note = f" but without the limit of {ensemble.max_ms:g} ms" if ensemble.max_ms else ""
    lines += [f"Baselines, estimated in the same way{limit_note}:"]
    lines += [f"  {name:<12} {format_estimate(estimate)}" for name, estimate in ensemble.baselines.items()]
    if ensemble.probe:
        lines.append(f"  {'linear_probe':<12} {format_estimate(ensemble.probe)}")
    lines.append(f"  {'chance':<12} {compute_chance_score(ensemble, pool):.3f}")
    if ensemble.lead and ensemble.method != "best_single" and len(pool.members) > 1:
        lines.append(format_significance(ensemble.lead))

    q_text = "" if ensemble.mean_q is None else f", mean Q {ensemble.mean_q:.2f}"
    lines += ["", f"{len(ensemble.members)} of {len(pool.members)} members kept ({ensemble.method}{q_text}):"]
    lines += [f"  {member.weight:.3f}  {member.name}" for member in ensemble.members[:_MAX_LISTED_MEMBERS]]
    if len(ensemble.members) > _MAX_LISTED_MEMBERS:
        lines.append(f"  and {len(ensemble.members) - _MAX_LISTED_MEMBERS} more")
    lines.append(
        f"Their score on the selection samples, {ensemble.selection_score:.3f}, is optimistically biased."
    )
    if ensemble.ms and pool.timing:
        lines.append(f"They take {ensemble.ms:g} ms a sample on {pool.timing.device}.")
    if advice := [sentence for finding in findings for sentence in finding.advice]:
        lines += ["", *advice]
    result_logger.info("\n".join(lines))


def format_test_score(ensemble: Fusion, test: TestScore) -> str:
    count_text = format_count(test.samples, f"test {ensemble.row_noun}")
    return f"{METRICS[ensemble.metric].title} on {count_text}: {format_score_with_accuracy(test)}"


def format_threshold(ensemble: Fusion) -> str:
    """Return a sentence on the threshold, with enough digits to tell it from 0 and 1."""
    assert ensemble.threshold is not None
    digits = 2 - math.floor(math.log10(max(min(ensemble.threshold, 1 - ensemble.threshold), 1e-12)))
    targets = ensemble.model_dump(include={"sensitivity", "specificity"}, exclude_none=True)
    target_text = "".join(f" for a {name} of {rate:g}" for name, rate in targets.items())
    threshold_text = f"{ensemble.threshold:.{digits}f}"
    return f"Threshold{target_text}: {ensemble.positive} is predicted from a probability of {threshold_text}"


def list_class_scores(ensemble: Fusion, test: TestScore, scope: str) -> list[str]:
    """Return the rates of the positive class, and its AUC unless that is the metric."""
    lines = [_format_rates(test.rates, scope)] if test.rates else []
    if test.auc and (ensemble.metric != "roc_auc" or len(ensemble.classes) > 2):
        class_text = f" of {ensemble.positive}" if len(ensemble.classes) > 2 else ""
        lines.append(f"ROC AUC{class_text} {scope}: {format_estimate(test.auc)}")
    return lines


def _format_rates(rates: Rates, scope: str) -> str:
    texts = (f"{name} {format_estimate(rate) if rate else 'undefined'}" for name, rate in rates)
    return f"Rates {scope}: {', '.join(texts)}"


def format_score_with_accuracy(test: TestScore) -> str:
    interval_text = "" if test.low is None else f"; 95% interval {test.low:.3f} to {test.high:.3f}"
    return f"{test.score:.3f} (accuracy {test.accuracy:.3f}{interval_text})"


def format_test_shortfall(ensemble: Ensemble) -> str | None:
    """Return a warning with the likely cause if the test score is worse than the estimate's interval."""
    test, estimate = ensemble.test, ensemble.estimate
    sign = METRICS[ensemble.metric].sign
    worst_estimate = min(sign * estimate.low, sign * estimate.high)
    if not test or _list_untested_classes(ensemble) or sign * test.score >= worst_estimate:
        return None
    if any(bound is not None and sign * bound >= worst_estimate for bound in (test.low, test.high)):
        cause = "The two intervals overlap, so the cause may be chance."
    else:
        cause = (
            "Probably related samples are in different folds (see --groups), or the test data differs from "
            "the training data. Quote the test score."
        )
    return (
        f"The test score, {test.score:.3f}, is worse than the cross-validated interval "
        f"({estimate.low:.3f} to {estimate.high:.3f}). {cause}"
    )


def list_test_caveats(ensemble: Ensemble | Student) -> list[str]:
    """Return sentences on the test samples that are not scored, and on the classes that the rest lack."""
    counts = {
        "identical or nearly identical to training samples": ensemble.test_copies,
        "from groups that have training samples": ensemble.test_group_members,
    }
    parts = [f"{format_count(count, 'test sample')} {reason}" for reason, count in counts.items() if count]
    caveats = []
    if parts:
        start = (
            "The test score leaves out" if ensemble.test else "There is no test score: the test data has only"
        )
        caveats.append(f"{start} {', and '.join(parts)}. test.csv names them in its column excluded.")
    if ensemble.test_lacks_groups:
        caveats.append(
            "The training data has groups and the test data has none, so the test score may include samples "
            "of training groups."
        )
    if untested_classes := _list_untested_classes(ensemble):
        caveats.append(
            f"No scored test sample has the label {format_list(untested_classes)}, so the test score is not "
            "comparable with the cross-validated score."
        )
    return caveats


def _list_untested_classes(ensemble: Ensemble | Student) -> list[str]:
    labels = {label for label, *_ in ensemble.test.confusion} if ensemble.test else set()
    return [name for name in ensemble.classes if labels and name not in labels]


def format_significance(lead: Estimate) -> str:
    """Return a sentence on whether the lead over the best single member is significant."""
    lead_text = format_estimate(lead, "+.3f")
    if lead.low == lead.high == 0:
        return "The ensemble scores the same as the best single member."
    if lead.high < 0:
        return f"The ensemble trails the best single member, beyond noise: {lead_text}."
    relation = "beyond" if lead.low > 0 else "within"
    return f"The lead over the best single member is {relation} noise: {lead_text}."


def list_warnings(
    ensemble: Ensemble, pool: Pool, record: RunRecord | None = None, findings: Sequence[Finding] = ()
) -> list[str]:
    """Return everything that undermines the scores. The rows of `pool` are those that were scored."""
    return [
        *filter(None, [format_test_shortfall(ensemble)]),
        *(warning for finding in findings for warning in finding.warnings),
        *_iter_estimate_warnings(ensemble, pool, record),
        *_iter_threshold_warnings(ensemble, pool),
        *list_test_caveats(ensemble),
    ]


def iter_notes(ensemble: Ensemble, pool: Pool, record: RunRecord | None = None) -> Iterator[str]:
    """Yield sentences on what was scored."""
    count_text = format_count(len(pool.samples), ensemble.row_noun)
    if pool.unit_indices is not None:
        yield f"The {len(pool.unit_indices):,} samples are pooled into {count_text} by '{ensemble.unit}'."
    if pool.groups is None:
        yield f"There are no groups, so the {count_text} were taken as independent."
    elif (group_count := len(np.unique(pool.groups))) > 1:
        yield f"Scored on {count_text} in {group_count:,} groups, which were kept whole."
        grouping = record.grouping if record else None
        if grouping and grouping != Grouping(source="declared") and grouping.describe():
            yield f"The groups come from {grouping.describe()}."
    if updates := record.updates if record else ():
        update_text = format_count(len(updates), "update")
        yield f"The run has had {update_text}. Samples in the last: {updates[-1].describe()}."
    if ensemble.steered:
        yield f"The estimate excludes {ensemble.steered:,} members that the search chose using the labels."
    if ensemble.unscored:
        yield f"Excluded from averages over classes: {', '.join(ensemble.unscored)}."
    if ensemble.metric == "kappa":
        yield f"The classes' order is {format_list(order_classes(ensemble.classes, ensemble.order), 20)}."


def _iter_threshold_warnings(ensemble: Ensemble, pool: Pool) -> Iterator[str]:
    for name, is_positive in ("sensitivity", True), ("specificity", False):
        if not (ensemble.positive and (target := getattr(ensemble, name))):
            continue
        count = int(np.sum((pool.labels == pool.classes.index(ensemble.positive)) == is_positive))
        if count / (count + 1) < target:
            noun = f"{'positive' if is_positive else 'negative'} {ensemble.row_noun}"
            yield (
                f"The threshold comes from only {format_count(count, noun)}, so expect a {name} of about "
                f"{count / (count + 1):.3f}, and not {target:g}."
            )
        rate = getattr(ensemble.test.rates, name) if ensemble.test and ensemble.test.rates else None
        if rate and rate.high < target:
            yield f"The interval of the {name} on the test data lies below the target of {target:g}."


def _iter_estimate_warnings(ensemble: Ensemble, pool: Pool, record: RunRecord | None) -> Iterator[str]:
    chance_score = compute_chance_score(ensemble, pool)
    sign = METRICS[ensemble.metric].sign
    if min(sign * ensemble.estimate.low, sign * ensemble.estimate.high) <= sign * chance_score:
        yield f"This is not shown to be better than guessing, which scores {chance_score:.3f}."
    if pool.groups is not None and len(np.unique(pool.groups)) == 1:
        yield "All scored samples come from one group, so the interval says nothing about other groups."
    if relabelled_count := sum(update.relabelled for update in (record.updates if record else ())):
        yield (
            f"Updates have changed {format_count(relabelled_count, 'label')}. Relabelling from the model's "
            "own list of errors raises later scores, even where the model was wrong. Confirm them on test "
            "data that was labelled independently."
        )
    if pool.folds is None:
        yield (
            "The pool has no fold column, so a leak cannot be ruled out: if its members were "
            "cross-validated, the models that predicted the selection rows were trained on the labels of "
            "the evaluation rows, and the estimate may be too high."
        )
    if fallback_count := sum(
        len(evaluation_indices)
        for selection_indices, evaluation_indices in iter_splits(pool)
        if not len(selection_indices)
    ):
        unit = "sample" if pool.groups is None else "group"
        latency_note = " The latency limit then keeps the fastest ones." if ensemble.max_ms else ""
        yield (
            f"A fold with a single {unit} has no selection samples, so {fallback_count:,} samples were "
            f"scored by the plain average of all members, for every method.{latency_note}"
        )
    if pool.groups is not None:
        yield from _iter_group_caveats(pool, pool.groups)


def compute_chance_score(ensemble: Ensemble, pool: Pool) -> float:
    """Return the score of a classifier that uses only the class frequencies.

    With a threshold, it must predict each class as often as the ensemble does.
    """
    class_count = len(pool.classes)
    metric = get_metric(ensemble, pool.classes)
    scored = pool.get_scored_mask(ensemble.unscored)
    frequencies = np.bincount(pool.labels, minlength=class_count) / len(pool.labels)
    if ensemble.threshold is None or not ensemble.validation or metric.uses_probabilities:
        return metric.compute_chance(frequencies, scored)
    weights = np.outer(frequencies, unpack_confusion(ensemble.validation.confusion, pool.classes).sum(axis=0))
    labels, predicted = np.divmod(np.arange(weights.size), class_count)
    return float(metric.score_reweighted(predicted.astype(float), labels, weights.reshape(1, -1), scored)[0])


def _iter_group_caveats(pool: Pool, groups: Ints) -> Iterator[str]:
    for index, name in enumerate(pool.classes):
        if len(np.unique(groups[pool.labels == index])) == 1:
            yield f"Class {name!r} comes from a single group, so it is confounded with that group."
    if pool.folds is not None and len(set(zip(groups, pool.folds, strict=True))) > len(set(groups)):
        yield "Some groups span folds, so members were trained on them and the estimate may be too high."


def format_estimate(estimate: Estimate, format_spec: str = ".3f") -> str:
    score, low, high = (format(value, format_spec) for value in (estimate.score, estimate.low, estimate.high))
    return f"{score} (95% interval {low} to {high})"
