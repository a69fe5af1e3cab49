"""paper.md: named fixed ensembles, and results fold by fold for a positive class."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ensemble.arrays import Floats, Ints
from ensemble.artifacts.schema import Member
from ensemble.config import Selection
from ensemble.pool.pool import Pool
from ensemble.scoring.confusion import compute_class_rates, compute_confusion_matrix
from ensemble.scoring.diversity import compute_mean_q
from ensemble.scoring.fusion import fuse_logits
from ensemble.scoring.metrics import compute_score
from ensemble.selection.cross_validation import cross_validate_selection
from ensemble.selection.selector import select_members

type MembersByColorization = dict[
    str, list[str]
]  # Members that differ only in colorization and seed, by colorization.
type Counts = Mapping[str, int]  # A fixed ensemble's member count per colorization.


def format_paper_tables(
    pool: Pool,
    columns: Mapping[str, MembersByColorization],
    ensembles: Mapping[str, Counts],
    positive: str | None,
    selection: Selection,
) -> str:
    pool = pool.sort_classes()
    parts = ["# Results", f"All figures are out of fold, on {len(pool.samples):,} samples."]
    if ensembles:
        parts += [
            "A fixed ensemble sums the softmax scores of its members. *Selected* is the selector's result "
            "for the same networks with at most as many members, scored on samples that were not used for "
            "selection; its mean Q is that of the final selection."
        ]
        for title, column in columns.items():
            parts += [
                f"## {_escape_markdown(title)}",
                *_format_fixed_ensembles(pool, column, ensembles, selection),
            ]
    if positive or not ensembles:
        parts += _format_fold_tables(pool, columns, positive)
    return "\n\n".join(parts) + "\n"


def _format_fixed_ensembles(
    pool: Pool, column: MembersByColorization, ensembles: Mapping[str, Counts], selection: Selection
) -> Iterator[str]:
    members_by_ensemble = {
        name: [member for colorization, count in counts.items() for member in column[colorization][:count]]
        for name, counts in ensembles.items()
        if counts
        and all(len(column.get(colorization, ())) >= count for colorization, count in counts.items())
    }
    column_pool = pool.take_subset(
        np.array([pool.members.index(member) for members in column.values() for member in members])
    )
    averages: dict[str, tuple[str, ...]] = {"F1": ()}
    if selection.unscored:
        averages[f"F1 without {', '.join(selection.unscored)}"] = selection.unscored
    selected = {
        size: _score_selection(column_pool, size, averages.values())
        for size in set(map(len, members_by_ensemble.values()))
    }

    rows = []
    details = []
    for name, members in members_by_ensemble.items():
        logits = pool.get_member_logits(members)
        scores = fuse_logits([Member(name=member, weight=1, temperature=1) for member in members], logits)
        f1 = [
            compute_score("f1_macro", scores, pool.labels, pool.get_scored_mask(unscored))
            for unscored in averages.values()
        ]
        rows.append(
            [
                name,
                len(members),
                compute_mean_q(logits.argmax(2) == pool.labels),
                *f1,
                *selected[len(members)],
            ]
        )
        details += [f"### {_escape_markdown(name)}", _format_class_table(pool, scores.argmax(1))]
    if rows:
        metric_names = ["mean Q", *averages]
        yield _format_table(
            ["ensemble", "members", *metric_names, *(f"selected: {name}" for name in metric_names)], rows
        )
    if incomplete_names := [name for name in ensembles if name not in members_by_ensemble]:
        yield f"Too few seeds or colorizations to form: {_escape_markdown('; '.join(incomplete_names))}."
    yield from details


def _score_selection(pool: Pool, size: int, averages: Iterable[tuple[str, ...]]) -> list[float | None]:
    selections = [Selection(max_members=size, unscored=unscored) for unscored in averages]
    predicted = pool.predict_classes(member.name for member in select_members(pool, selections[0]))
    return [
        compute_mean_q(predicted == pool.labels),
        *(cross_validate_selection(pool, selection).estimate.score for selection in selections),
    ]


def _format_class_table(pool: Pool, predicted: Ints) -> str:
    counts = compute_confusion_matrix(predicted, pool.labels, len(pool.classes))
    rates = compute_class_rates(counts)
    rows = [
        [name, rates.precision[index], rates.recall[index], rates.f1[index], *counts[index].tolist()]
        for index, name in enumerate(pool.classes)
    ]
    return _format_table(
        ["class", "precision", "recall", "F1", *(f"as {name}" for name in pool.classes)], rows
    )


def _format_fold_tables(
    pool: Pool, columns: Mapping[str, MembersByColorization], positive: str | None
) -> Iterator[str]:
    """Yield the per-fold tables. Without `positive`, the one-vs-rest metrics are averaged over classes."""
    assert pool.folds is not None
    folds = np.unique(pool.folds)
    positives = [pool.classes.index(positive)] if positive else list(range(len(pool.classes)))

    def compute_metrics(predicted: Ints, rows: Ints) -> Floats:
        counts = compute_confusion_matrix(predicted[rows], pool.labels[rows], len(pool.classes))
        rates = compute_class_rates(counts)
        by_class = np.array([rates.recall, rates.specificity, rates.f1])[:, positives]
        averages = np.ma.masked_invalid(by_class).mean(1).filled(np.nan)
        percent: Floats = 100 * np.array([counts.trace() / counts.sum(), *averages])
        return percent

    header = ["accuracy", "sensitivity", "specificity", "F1"]
    means = []
    details = []
    for title, column in columns.items():
        members = [member for members in column.values() for member in members]
        for member in members:
            name = title if len(members) == 1 else member
            predicted = pool.predict_classes([member])[0]
            table = np.array(
                [compute_metrics(predicted, np.flatnonzero(pool.folds == fold)) for fold in folds]
            )
            mean = table.mean(0)
            deviation = table.std(0, ddof=1)
            means.append([name, *mean])
            rows = [[int(fold), *row] for fold, row in zip(folds, table, strict=True)]
            rows += [["mean", *mean], ["standard deviation", *deviation]]
            details += [f"### {_escape_markdown(name)}", _format_table(["fold", *header], rows, digits=2)]
    yield (
        f"## {_escape_markdown(positive)} against the rest"
        if positive
        else "## Each class against the rest, averaged"
    )
    yield f"In percent, as means over {len(folds)} folds. No threshold or unit applies."
    yield _format_table(["member", *header], means, digits=2)
    yield from details


def _format_table(header: Sequence[str], rows: Iterable[Sequence[object]], digits: int = 3) -> str:
    def format_cell(value: object) -> str:
        if value is None or value != value:
            return "–"
        return f"{value:.{digits}f}" if isinstance(value, float) else _escape_markdown(str(value))

    lines = [
        list(map(format_cell, header)),
        ["---"] * len(header),
        *(list(map(format_cell, row)) for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escape_markdown(name: str) -> str:
    """Return `name` with Markdown syntax escaped."""
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(name.split()))
