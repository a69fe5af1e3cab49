"""Validation and assembly of unordered rows, one for each member and sample, into a complete pool."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import SupportsIndex

import numpy as np

from ensemble.arrays import Floats, Ints, Mask
from ensemble.artifacts.paths import SAMPLES_FILE
from ensemble.pool.pool import Pool
from tasks.runtime.errors import InputError

REQUIRED_COLUMNS = ("member", "sample", "label")
OPTIONAL_COLUMNS = ("fold", "group")
REFIT_COLUMN = "refit_logits"
# A probability of zero has no finite logit. It is replaced by this fraction of the top probability.
_MIN_PROBABILITY_RATIO = 1e-7


@dataclass
class EncodedColumn:
    """A dictionary-encoded text column, because a pool repeats few names over millions of rows.

    The empty string has code 0.
    """

    code_by_name: dict[str, int] = field(default_factory=lambda: {"": 0})
    parts: list[Ints] = field(default_factory=list)

    def encode(self, names: Iterable[str]) -> Ints:
        return np.fromiter(
            (self.code_by_name.setdefault(name, len(self.code_by_name)) for name in names), np.int32
        )

    def decode(self, code: SupportsIndex) -> str:
        return list(self.code_by_name)[code]

    def get_codes(self) -> Ints:
        if len(self.parts) != 1:
            self.parts = [np.concatenate([np.empty(0, np.int32), *self.parts])]
        return self.parts[0]

    def get_used_codes(self, codes: Ints) -> dict[str, int]:
        """Return the code of each name that occurs in `codes`, sorted by name."""
        used = np.bincount(codes, minlength=len(self.code_by_name))
        return {name: code for name, code in sorted(self.code_by_name.items()) if used[code]}


class PoolBuilder:
    """Collects the rows of one pool in batches."""

    def __init__(self, source: str, classes: tuple[str, ...]) -> None:
        if len(classes) < 2 or len(set(classes)) < len(classes):
            raise InputError(f"{source} has the classes {list(classes)}. Expected two or more unique names.")
        self.source = source
        self.classes = classes
        self.columns = {name: EncodedColumn() for name in REQUIRED_COLUMNS + OPTIONAL_COLUMNS}
        self._logits: list[Floats] = []
        self._refit_logits: list[Floats | None] = []

    def add_rows(self, codes: dict[str, Ints], logits: Floats, refit_logits: Floats | None = None) -> None:
        """Append a batch. codes: each (rows,), from that column's `encode`. logits: (rows, classes)."""
        for name, column in self.columns.items():
            column.parts.append(codes.get(name, np.zeros(len(logits), np.int32)))
        if not np.isfinite(logits).all():
            max_logits = logits.max(axis=1, keepdims=True)
            self.reject_rows(
                ~np.isfinite(max_logits[:, 0]), codes, "has logits that are missing, NaN or infinite"
            )
            logits = np.where(
                logits == -np.inf, max_logits + np.float32(np.log(_MIN_PROBABILITY_RATIO)), logits
            )
        if refit_logits is not None:
            self.reject_rows(
                ~np.isfinite(refit_logits).all(axis=1), codes, f"has {REFIT_COLUMN} that are not finite"
            )
        self._logits.append(logits)
        self._refit_logits.append(refit_logits)

    def reject_rows(self, is_invalid: Mask, codes: dict[str, Ints], problem: str) -> None:
        """Raise InputError with the member and sample of the first row where `is_invalid` is true."""
        if is_invalid.any():
            member, sample = (
                self.columns[name].decode(codes[name][is_invalid.argmax()]) for name in REQUIRED_COLUMNS[:2]
            )
            raise InputError(f"{self.source}: member {member!r}, sample {sample!r} {problem}. Fix that row.")

    def build_pool(self, expected: dict[str, Ints] | None = None) -> Pool:
        """Return the validated pool.

        `expected` holds the codes of a run's samples. If it is given, members that lack whole folds are
        dropped.
        """
        codes = {name: column.get_codes() for name, column in self.columns.items()}
        if not len(codes["member"]):
            raise InputError(f"{self.source} has no rows of logits. Add one for each member and sample.")
        for name in REQUIRED_COLUMNS:
            self.reject_rows(codes[name] == 0, codes, f"has no {name}")
        members = self.columns["member"].get_used_codes(codes["member"])
        sample_codes = self.columns["sample"].get_used_codes(codes["sample"]) if expected is None else None
        samples = np.array(list(sample_codes.values())) if sample_codes else (expected or codes)["sample"]

        sample_code_count = len(self.columns["sample"].code_by_name)
        cells = codes["member"].astype(np.int64) * sample_code_count + codes["sample"]
        counts = np.bincount(
            cells, minlength=len(self.columns["member"].code_by_name) * sample_code_count
        ).reshape(-1, sample_code_count)
        if counts.max() > 1:
            self.reject_rows(counts.ravel()[cells] > 1, codes, "appears more than once")
        present = counts[:, samples] > 0
        del cells, counts
        if expected is not None:
            self.reject_rows(~np.isin(codes["sample"], samples), codes, f"is not in the run's {SAMPLES_FILE}")
            members = self._filter_complete_members(members, present, expected["fold"])
        self._reject_missing_samples(members, present, samples)

        sample_columns = {
            name: self._get_sample_values(name, codes, expected)[samples]
            for name in ("label", *OPTIONAL_COLUMNS)
        }
        for name in OPTIONAL_COLUMNS:
            if sample_columns[name].any() and not sample_columns[name].all():
                self.reject_rows(codes[name] == 0, codes, f"has no {name}, though other rows have one")
        class_indices = np.array(
            [self.classes.index(name) if name in self.classes else -1 for name in self._label_names]
        )
        if (unknown := sample_columns["label"][class_indices[sample_columns["label"]] < 0]).size:
            problem = (
                f"has the label {self._label_names[unknown[0]]!r}, which is none of {list(self.classes)}"
            )
            self.reject_rows(codes["label"] == unknown[0], codes, problem)
        names = list(self.columns["sample"].code_by_name)
        member_codes = np.array(list(members.values()))
        refit_logits = None
        if any(part is not None for part in self._refit_logits):
            pairs = zip(self._logits, self._refit_logits, strict=True)
            parts = [part if refit_part is None else refit_part for part, refit_part in pairs]
            refit_logits = self._assemble_logits(parts, codes, member_codes, samples)
        return Pool(
            members=tuple(members),
            samples=tuple(names[code] for code in samples),
            classes=self.classes,
            labels=class_indices[sample_columns["label"]],
            logits=self._assemble_logits(self._logits, codes, member_codes, samples),
            refit_logits=refit_logits,
            folds=self._convert_to_integers("fold", sample_columns["fold"]),
            groups=self._convert_to_integers("group", sample_columns["group"]),
        )

    @property
    def _label_names(self) -> list[str]:
        return list(self.columns["label"].code_by_name)

    def _filter_complete_members(self, members: dict[str, int], present: Mask, folds: Ints) -> dict[str, int]:
        has_all_folds = np.all([present[:, folds == fold].any(axis=1) for fold in np.unique(folds)], axis=0)
        if not has_all_folds.any():
            raise InputError(f"{self.source} has no member with every fold done. Resume the search.")
        return {name: code for name, code in members.items() if has_all_folds[code]}

    def _reject_missing_samples(self, members: dict[str, int], present: Mask, samples: Ints) -> None:
        for member, code in members.items():
            if not present[code].all():
                missing_index = present[code].argmin()
                reference_members = np.flatnonzero(present[:, missing_index])
                reference_note = (
                    f", which member {self.columns['member'].decode(reference_members[0])!r} has"
                    if reference_members.size
                    else ""
                )
                raise InputError(
                    f"{self.source}: member {member!r} is missing {np.sum(~present[code])} of {len(samples)} "
                    f"samples, such as {self.columns['sample'].decode(samples[missing_index])!r}"
                    f"{reference_note}. Every member needs one row for every sample."
                )

    def _get_sample_values(self, name: str, codes: dict[str, Ints], expected: dict[str, Ints] | None) -> Ints:
        """Return each sample's value in column `name`. Raise InputError if a sample's rows disagree."""
        reference_codes = expected or codes
        values = np.zeros(len(self.columns["sample"].code_by_name), np.int32)
        values[reference_codes["sample"]] = reference_codes[name]
        is_different = values[codes["sample"]] != codes[name]
        if is_different.any():
            rows = codes["sample"] == codes["sample"][is_different.argmax()]
            reference_code = (
                values[codes["sample"][rows][0]] if expected else np.bincount(codes[name][rows]).argmax()
            )
            mismatch_mask = rows & (codes[name] != reference_code)
            reference_member = self.columns["member"].decode(
                codes["member"][(rows & ~mismatch_mask).argmax()]
            )
            actual_value, expected_value = (
                self.columns[name].decode(code) for code in (codes[name][mismatch_mask][0], reference_code)
            )
            reference_source = SAMPLES_FILE if expected else f"member {reference_member!r}"
            self.reject_rows(
                mismatch_mask,
                codes,
                f"has the {name} {actual_value!r}, where {reference_source} has {expected_value!r}",
            )
        return values

    def _assemble_logits(
        self, parts: list[Floats], codes: dict[str, Ints], members: Ints, samples: Ints
    ) -> Floats:
        """Return the logits: (members, samples, classes). Dropped members are written to a scratch row."""
        index_by_code = {}
        for name, kept_codes in (("member", members), ("sample", samples)):
            index_by_code[name] = np.full(len(self.columns[name].code_by_name), -1)
            index_by_code[name][kept_codes] = np.arange(len(kept_codes))
        logits = np.empty((len(members) + 1, len(samples), len(self.classes)), np.float32)
        stop = len(codes["member"])
        while parts:  # Each part is freed after it is copied.
            part = parts.pop()
            rows = slice(stop - len(part), stop)
            logits[
                index_by_code["member"][codes["member"][rows]], index_by_code["sample"][codes["sample"][rows]]
            ] = part
            stop = rows.start
        return logits[:-1]

    def _convert_to_integers(self, name: str, codes: Ints) -> Ints | None:
        """Return an integer for each code. Numeric folds keep their value; other names get their rank."""
        if not codes.any():
            return None
        used = self.columns[name].get_used_codes(codes)
        is_numeric = name == "fold" and all(text.isdecimal() and len(text) < 10 for text in used)
        numbers = np.zeros(codes.max() + 1, int)
        numbers[list(used.values())] = list(map(int, used)) if is_numeric else range(len(used))
        return numbers[codes]
