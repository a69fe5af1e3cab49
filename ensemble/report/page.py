"""Rendering of report.html."""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ensemble.artifacts.paths import LABEL_ERRORS_FILE, REPORT_FILE
from ensemble.artifacts.run_record import read_run_record
from ensemble.artifacts.schema import Ensemble
from ensemble.inference.predictions import write_table
from ensemble.pool.pool import Pool
from ensemble.pool.units import merge_units
from ensemble.report import sections
from ensemble.report.console import list_test_caveats
from ensemble.report.curves import predict_out_of_fold
from ensemble.report.findings import Finding
from ensemble.report.label_errors import LabelError, find_label_errors, name_samples
from ensemble.report.member_methods import describe_members
from ensemble.report.reproduction import write_reproduction
from ensemble.report.results import read_results, write_results
from ensemble.report.run_metadata import format_settings, read_completion_times
from ensemble.report.thumbnails import read_thumbnail_table
from ensemble.scoring.confusion import compute_confusion_matrix, unpack_confusion
from ensemble.scoring.metrics import METRICS
from tasks.io.atomic import write_atomic
from tasks.io.output_kinds import tag_text


def _encode_data_url(content: bytes | str, media_type: str | None = None) -> str:
    """Without `media_type`, the content is a PNG or a JPEG."""
    data = content.encode() if isinstance(content, str) else content
    media_type = media_type or ("image/png" if data.startswith(b"\x89PNG") else "image/jpeg")
    return f"data:{media_type};base64,{b64encode(data).decode()}"


TEMPLATES = Environment(
    loader=PackageLoader("ensemble.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {"data_url": _encode_data_url, "format_as": format}


def write_report(directory: Path, pool: Pool, ensemble: Ensemble, findings: Sequence[Finding] = ()) -> None:
    """Write report.html and the files that go with it into a run. Needs neither the data nor PyTorch."""
    record = read_run_record(directory)
    write_reproduction(directory, pool, ensemble, record)
    write_results(directory, pool, ensemble)
    results = read_results(directory, pool, ensemble)
    train = results["train"]
    sample_pool = pool.sort_classes().use_refit_logits()
    pool = merge_units(sample_pool, ensemble.unit)
    probabilities = predict_out_of_fold(sample_pool, ensemble.members, ensemble.calibration)
    label_errors = find_label_errors(sample_pool, probabilities)
    if pool.unit_indices is not None:
        units = dict(zip(sample_pool.samples, np.take(pool.samples, pool.unit_indices), strict=True))
        label_errors = name_samples(find_label_errors(pool, train.probabilities), label_errors, units)
    counts = compute_confusion_matrix(train.predicted, pool.labels, len(pool.classes))
    test_counts = unpack_confusion(ensemble.test.confusion if ensemble.test else (), pool.classes)
    page = TEMPLATES.get_template("report.html").render(
        name=directory.resolve().name,
        run=record,
        settings=format_settings(record.settings),
        findings=findings,
        pool=pool,
        ensemble=ensemble,
        metric=METRICS[ensemble.metric].title,
        test_caveats=list_test_caveats(ensemble),
        summary=sections.build_summary_section(pool, ensemble, record, findings),
        members=sections.build_members_section(
            pool, ensemble, read_completion_times(directory, pool.members)
        ),
        classes=sections.build_classes_section(counts, pool.classes),
        test_classes=sections.build_classes_section(test_counts, pool.classes) if test_counts.any() else None,
        candidates=describe_members(directory, ensemble, record.folds),
        confidence=sections.build_confidence_section(train),
        curves={
            name: sections.build_curves_section(split, ensemble.positive) for name, split in results.items()
        },
        gallery=sections.build_gallery_section(label_errors, read_thumbnail_table(directory)),
    )
    write_table(directory / LABEL_ERRORS_FILE, LabelError._fields, label_errors)
    write_atomic(directory / REPORT_FILE, tag_text(page, "report"))
