"""Writing reproduce.toml, the settings file that retrains the selected members of a run."""

from pathlib import Path

import tomli_w

from ensemble.artifacts.paths import REPRODUCTION_FILE
from ensemble.artifacts.reproduction import Reproduction, compute_run_fingerprint
from ensemble.artifacts.run_record import RunRecord
from ensemble.artifacts.schema import Ensemble
from ensemble.pool.pool import Pool
from ensemble.report.member_methods import read_selected_candidates
from tasks.io.atomic import write_atomic
from tasks.io.output_kinds import tag_settings
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger

# These choose the candidates, depend on measured times, or describe the hardware. All others are copied.
_OMITTED_SETTINGS = {
    "colorizations", "backbones", "seeds", "recipe", "recipes", "epochs", "size", "space", "ensembles",
    "preset", "budget", "max_ms", "distill", "address", "gpus_per_trial", "patience", "allow_removal",
}  # fmt: skip
_HEADER = "# ensemble-search run DATA --config reproduce.toml --out NEW_RUN\n"
_UPDATE_COMMENT = "# The run was updated, so a new run may assign other folds and give other logits.\n"


def write_reproduction(directory: Path, pool: Pool, ensemble: Ensemble, record: RunRecord) -> None:
    """Write the file, unless a member comes from another tool. `pool` has one row for each sample."""
    candidates = read_selected_candidates(directory, ensemble, record.folds)
    member_names = {name for candidate in candidates for name in candidate.members.values()}
    if pool.folds is None or any(member.name not in member_names for member in ensemble.members):
        return
    selection = ensemble.selection
    weights_keys = {candidate.weights_key for candidate in candidates}
    reproduction = Reproduction(
        fingerprint=compute_run_fingerprint(record.fingerprint, pool.folds, selection),
        calibration=ensemble.calibration,
        pretrained={key: digest for key, digest in record.versions.items() if key in weights_keys},
        members=ensemble.members,
        candidates=tuple(candidates),
    )
    weights_files = record.settings.get("weights", {})
    changes = {
        "folds": len(record.folds),
        "weights": {
            candidate.backbone: path
            for candidate in candidates
            if candidate.weights and (path := weights_files.get(candidate.backbone, weights_files.get("")))
        },
        # The defaults of `Candidate` and `Recipe` never change, because member names depend on them.
        "reproduce": reproduction.model_dump(mode="json", exclude_defaults=True),
    }
    settings = {
        name: value
        for name, value in (record.settings | selection.model_dump(mode="json") | changes).items()
        if name not in _OMITTED_SETTINGS and value not in (None, [], {})
    }
    # A file name that is not UTF-8 has lone surrogates, which TOML cannot hold.
    document = tomli_w.dumps(settings).encode(errors="replace").decode()
    text = _HEADER + (_UPDATE_COMMENT if record.updates else "") + document
    try:
        write_atomic(directory / REPRODUCTION_FILE, tag_settings(text))
    except InputError as error:
        logger.info(f"Note: {error}")
