"""Recognizing the files that ensemble-search writes.

A run or gallery lists its files in outputs.json, with a digest of each CSV file. HTML, Markdown, PNG and
Parquet files also carry a tag, which survives a copy or a download, and JSON files state their format. A CSV
file has no room for a tag, so outside a list its columns and cells are validated.
"""

import csv
import io
import json
import math
import re
import struct
import zlib
from pathlib import Path
from typing import Any, Literal

from tasks.io.migrations import UNTAGGED_COLUMNS, UNTAGGED_PAPER, UNTAGGED_REPORT

type OutputKind = Literal[
    "predictions", "counts", "mistakes", "report", "paper", "preview", "colorization", "log",
    "run", "ensemble", "history", "times", "bundle",
    "proportions", "explanation", "samples", "fingerprint", "removed", "pictures", "trial", "backbone",
    "test_samples", "columns", "settings", "outputs",
]  # fmt: skip

OUTPUT_LIST_FILE = "outputs.json"
OUTPUT_LIST_KEY = "ensemble_search_outputs"
# The digest of the recipe makes the name unique, so that a damaged trial file is recognized too.
TRIAL_NAME = re.compile(r".+-\d+px-[0-9a-f]{8}-s\d+-fold\d+\.(parquet|safetensors)")
_DERIVED_NAME = re.compile(r".+-\d+px-[0-9a-f]{8}-(s\d+-refit|features)\.safetensors")

_JSON_KEYS: dict[OutputKind, set[str]] = {
    "run": {"format", "classes", "folds", "fingerprint", "encoding", "versions"},
    "ensemble": {"format", "classes", "metric", "members", "calibration"},
    "history": {"format", "spent", "attempts"},
    "times": {"format", "completed_at"},
    "bundle": {"format", "files"},
    "outputs": {OUTPUT_LIST_KEY},
}
_RUN_FILES: dict[str, OutputKind] = {
    "samples.parquet": "samples",
    "fingerprint.parquet": "fingerprint",
    "removed.parquet": "removed",
    "pictures.parquet": "pictures",
    "test_samples.parquet": "test_samples",
    "columns.parquet": "columns",
    "test_columns.parquet": "columns",
    "ray.log": "log",
    "report.html": "report",
    "paper.md": "paper",
}
PARQUET_TAG = b"ensemble-search"  # A key of the file's metadata.
_TEXT_TAG = b"<!-- ensemble-search "
_PNG_HEADER_SIZE = 33  # The signature and the IHDR chunk.


def identify_file(path: Path) -> OutputKind | None:
    """Return the kind of an existing file, or None if ensemble-search did not write it."""
    if TRIAL_NAME.fullmatch(path.name) or _DERIVED_NAME.fullmatch(path.name):
        return "trial"
    is_in_run = path.name in _RUN_FILES and path.name in list_outputs(path.parent)
    if path.name == "ray.log":
        return "log" if is_in_run else None
    content = path.read_bytes()
    kind = identify_content(path.name, content)
    if kind and kind == _RUN_FILES.get(path.name) and not _has_tag(content):
        return kind if is_in_run else None
    if not kind and path.match("*-pretrained*.safetensors") and not _read_safetensors_header(content):
        is_damaged = any(TRIAL_NAME.fullmatch(sibling.name) for sibling in path.parent.iterdir())
        return "backbone" if is_damaged else None
    # A user may have added the group column, so the file that is written with it must exist.
    if kind == "predictions" and b"group" in content.partition(b"\n")[0].split(b","):
        return kind if path.with_name(f"{path.stem}-counts.csv").exists() else None
    return kind


def read_output_list(directory: Path) -> dict[str, list[str]] | None:
    """Return the accepted digests of each listed file, or None without a list. Only CSV files have any."""
    try:
        return dict(json.loads((directory / OUTPUT_LIST_FILE).read_bytes())[OUTPUT_LIST_KEY])
    except OSError, ValueError, LookupError, TypeError:
        return None


def list_outputs(directory: Path) -> list[str]:
    """Return the names in the directory's list. Formats 1 and 2 stored none, so the usual names apply."""
    if (digests := read_output_list(directory)) is not None:
        return list(digests)
    record = directory / "run.json"
    is_run = record.is_file() and identify_file(record) == "run"
    return [name for name in _RUN_FILES if is_run and (directory / name).exists()]


def identify_content(name: str, content: bytes) -> OutputKind | None:
    """Return the kind of `content` as the file `name`, or None if it is not an output."""
    if TRIAL_NAME.fullmatch(name) or _DERIVED_NAME.fullmatch(name):
        return "trial"
    if name.endswith(".safetensors"):
        return "backbone" if '"candidate":' in _read_safetensors_header(content) else None
    if name.endswith(".toml"):
        text = content.partition(b"\n")[2].decode(errors="replace")
        return "settings" if tag_settings(text) == content else None
    if _TEXT_TAG in content:
        text = content[: content.rindex(_TEXT_TAG) - 1].decode(errors="replace")
        kinds: tuple[OutputKind, ...] = "report", "paper", "explanation"
        return next((kind for kind in kinds if tag_text(text, kind) == content), None)
    if name == "report.html" and UNTAGGED_REPORT.fullmatch(content):
        return "report"
    if name == "paper.md" and UNTAGGED_PAPER.fullmatch(content):
        return "paper"
    try:
        if content.startswith(b"\x89PNG"):
            return _identify_png(content)
        if content.startswith(b"PAR1"):
            is_output = (
                _has_tag(content) or set(_read_parquet_metadata(content).schema.names) <= UNTAGGED_COLUMNS
            )
            return _RUN_FILES.get(name) if is_output else None
        if content.startswith(b"{"):
            keys = json.loads(content).keys()
            return next((kind for kind, required in _JSON_KEYS.items() if required <= keys), None)
        return _identify_csv(content) if content.startswith((b"sample,", b"group,")) else None
    except ValueError, OSError, RuntimeError, csv.Error:
        return None


def tag_text(text: str, kind: OutputKind) -> bytes:
    """Return the HTML or Markdown with a last comment that states its kind and checksum."""
    content = text.encode()
    return content + b"\n" + _TEXT_TAG + f"{kind} {zlib.crc32(content):08x} -->\n".encode()


def tag_settings(text: str) -> bytes:
    """Return the TOML with a first comment that states its checksum."""
    return f"# ensemble-search settings {zlib.crc32(text.encode()):08x}\n{text}".encode()


def tag_png(content: bytes, kind: OutputKind) -> bytes:
    """Return the PNG with a text chunk that states its kind and the checksum of its other chunks."""
    chunk = b"tEXtSoftware\0" + f"ensemble-search {kind} {zlib.crc32(content):08x}".encode()
    tag = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return content[:_PNG_HEADER_SIZE] + tag + content[_PNG_HEADER_SIZE:]


def _identify_png(content: bytes) -> OutputKind | None:
    tag_end = _PNG_HEADER_SIZE + 12 + int.from_bytes(content[_PNG_HEADER_SIZE : _PNG_HEADER_SIZE + 4])
    kinds: tuple[OutputKind, ...] = "preview", "colorization", "explanation"
    for kind in kinds:
        if tag_png(content[:_PNG_HEADER_SIZE] + content[tag_end:], kind) == content:
            return kind
    return None


def _has_tag(content: bytes) -> bool:
    """Return whether a Parquet or text file has a tag."""
    if content.startswith(b"PAR1"):
        return PARQUET_TAG in (_read_parquet_metadata(content).metadata or {})
    return _TEXT_TAG in content


def _read_parquet_metadata(content: bytes) -> Any:
    import pyarrow as pa
    import pyarrow.parquet as pq

    return pq.read_metadata(pa.BufferReader(content))


def _identify_csv(content: bytes) -> OutputKind | None:
    """Return the kind of a CSV output, or None.

    The cells are validated too, so a table with an added column or a corrected class is not an output.
    """
    header, *rows = csv.reader(io.StringIO(content.decode(), newline=""))
    if any(len(row) != len(header) for row in rows):
        return None
    if header == ["sample", "label", "prediction", "confidence", "label_probability"]:
        return "mistakes"
    if header == ["group", "class", "count", "proportion", "low", "high"]:
        return "proportions"
    if header == ["sample", "prediction", "heat_map", "rank", "neighbor", "neighbor_label"]:
        return "explanation"
    header_pattern = ",".join(re.sub(r"(?s)^([pn]_).*", r"\1", name) for name in header)
    if re.fullmatch(r"group,samples(,n_)+(,review)?", header_pattern):
        return "counts" if all(int(row[1]) == sum(map(int, row[2:])) for row in rows) else None
    if re.fullmatch(
        r"sample,prediction,confidence(,p_)+(,group)?(,outside_range)?(,excluded)?"
        r"(,ood_score,out_of_distribution)?(,prediction_set,set_size)?(,review)?",
        header_pattern,
    ):
        return (
            "predictions"
            if all(_is_prediction(dict(zip(header, row, strict=True))) for row in rows)
            else None
        )
    return None


def _is_prediction(row: dict[str, str]) -> bool:
    probabilities = {name[2:]: float(cell) for name, cell in row.items() if name.startswith("p_")}
    confidence = float(row["confidence"])
    top_classes = [name for name, probability in probabilities.items() if probability == confidence]
    expected = [""] if row.get("review") == "True" else [*top_classes, *(f"'{name}" for name in top_classes)]
    return (
        row["prediction"] in expected
        and math.isclose(sum(probabilities.values()), 1, abs_tol=1e-4)
        and all(
            row.get(flag, "True") in ("True", "False")
            for flag in ("outside_range", "out_of_distribution", "review")
        )
    )


def _read_safetensors_header(content: bytes) -> str:
    """Return the JSON header, or "" if it is not valid."""
    try:
        return json.dumps(json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]))
    except ValueError:
        return ""
