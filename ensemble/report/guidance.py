"""The findings of a run that qualify its score, or advise on the next step."""

from pathlib import Path

from ensemble.artifacts.run_record import read_run_record
from ensemble.artifacts.schema import Ensemble
from ensemble.pool.pool import Pool
from ensemble.report.findings import Finding
from ensemble.report.member_methods import read_selected_candidates
from ensemble.report.next_steps import build_budget_finding, build_learning_curve_finding
from ensemble.report.results import read_results
from ensemble.report.subgroups import build_subgroup_finding, list_covariate_warnings

_REPRODUCTION_WARNING = (
    "The candidates were selected in another run. On that run's samples this estimate is optimistically "
    "biased, so quote the original one."
)


def list_findings(directory: Path, pool: Pool, ensemble: Ensemble) -> list[Finding]:
    """Return the findings from a run's stored files. `pool` has one row for each sample."""
    record = read_run_record(directory)
    candidates = read_selected_candidates(directory, ensemble, record.folds)
    covariates = {
        covariate.name: None for candidate in candidates for covariate in candidate.recipe.covariates
    }
    warnings = list_covariate_warnings(pool, tuple(covariates))
    if record.settings.get("reproduce"):
        warnings.append(_REPRODUCTION_WARNING)
    findings = [Finding(warnings=warnings)]
    if pool.columns:
        findings.append(
            build_subgroup_finding(read_results(directory, pool, ensemble), ensemble, record.guidance)
        )
    return [
        *findings,
        build_learning_curve_finding(record.guidance, ensemble),
        build_budget_finding(directory, pool, ensemble, record),
    ]
