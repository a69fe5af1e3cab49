"""Heads, which map a trial's features to logits."""

from tasks.heads.base import HeadParameters
from tasks.heads.kernel import KERNEL_HEADS
from tasks.heads.registry import (
    check_heads,
    compute_head_logits,
    estimate_fit_seconds,
    fit_heads,
    list_head_names,
    list_parameter_groups,
)

__all__ = [
    "KERNEL_HEADS",
    "HeadParameters",
    "check_heads",
    "compute_head_logits",
    "estimate_fit_seconds",
    "fit_heads",
    "list_head_names",
    "list_parameter_groups",
]
