"""Rendering of report.html."""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from ensemble.artifacts.paths import LABEL_ERRORS_FILE, REPORT_FILE
from ensemble.artifacts.run_record import read_run_record
from ensemble.artifacts.schema import Ensemble
from ensemble.inference.predictions import write_table
from ensemble.pool.pool import Pool
from ensemble.report import sections
from ensemble.report.console import list_test_caveats
from ensemble.report.curves import predict_out_of_fold
from ensemble.report.facts import format_settings, read_completion_times
from ensemble.report.findings import Finding
from ensemble.report.label_errors import LabelError, find_label_errors
from ensemble.report.member_methods import describe_members
from ensemble.report.pictures import read_thumbnail_table
from ensemble.report.reproduction import write_reproduction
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
    """Write report.html, mistakes.csv and reproduce.toml into a run. Needs neither the data nor PyTorch."""
    record = read_run_record(directory)
    write_reproduction(directory, pool, ensemble, record)
    pool = pool.sort_classes().use_refit_logits()
    probabilities = predict_out_of_fold(pool, ensemble.members, ensemble.calibration)
    label_errors = find_label_errors(pool, probabilities)
    counts = compute_confusion_matrix(probabilities.argmax(axis=1), pool.labels, len(pool.classes))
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
        summary=sections.build_summary_section(pool, ensemble, record),
        members=sections.build_members_section(
            pool, ensemble, read_completion_times(directory, pool.members)
        ),
        classes=sections.build_classes_section(counts, pool.classes),
        test_classes=sections.build_classes_section(test_counts, pool.classes) if test_counts.any() else None,
        candidates=describe_members(directory, ensemble, record.folds),
        confidence=sections.build_confidence_section(pool, probabilities),
        gallery=sections.build_gallery_section(label_errors, read_thumbnail_table(directory)),
    )
    write_table(directory / LABEL_ERRORS_FILE, LabelError._fields, label_errors)
    write_atomic(directory / REPORT_FILE, tag_text(page, "report"))
