"""Former import paths, until their last importers use `tasks.heads`."""

from tasks.heads import KERNEL_HEADS, HeadParameters

__all__ = ["KERNEL_HEADS", "HeadParameters", "estimate_fit_flops"]


def estimate_fit_flops(sample_count: int, feature_count: int) -> float:
    return 2 * sample_count * min(sample_count, 3072) * (feature_count + min(sample_count, 3072))
