"""Writing JSON values as TOML, which the standard library only reads."""

import json
import re
from collections.abc import Mapping
from typing import Any


def format_toml(table: Mapping[str, Any], prefix: str = "") -> str:
    """Return a document with a section for each inner table. TOML has no null, so None is omitted."""
    lines = []
    sections = []
    for key, value in table.items():
        name = prefix + _format_key(key)
        if isinstance(value, dict):
            sections.append(f"\n[{name}]\n{format_toml(value, f'{name}.')}")
        elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            sections += [f"\n[[{name}]]\n{format_toml(item, f'{name}.')}" for item in value]
        elif value is not None:
            lines.append(f"{_format_key(key)} = {_format_value(value)}\n")
    return "".join(lines + sections)


def _format_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _format_value(key)


def _format_value(value: object) -> str:
    # A file name that is not UTF-8 has lone surrogates, which TOML cannot hold.
    text = json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()
    return text.replace("\x7f", r"\u007f")
