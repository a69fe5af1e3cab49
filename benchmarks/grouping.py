"""The time and recall of the search for near copies, at growing numbers of samples.

python -m benchmarks.grouping [SAMPLE_COUNT...]
"""

import sys
import time

import numpy as np
from scipy.ndimage import uniform_filter

from tasks.grouping.near_copies import compute_descriptors, find_near_copies


def make_thumbnails(sample_count):
    """Return random textures, followed by a turned, darker and noisier copy of each."""
    rng = np.random.default_rng(0)
    originals = uniform_filter(rng.random((sample_count // 2, 1, 32, 32), np.float32), 3, axes=(2, 3))
    copies = 0.8 * np.rot90(originals, axes=(2, 3)) + 0.05 * rng.random(originals.shape, np.float32)
    return (255 * np.concatenate([originals, copies])).astype(np.uint8)


def main():
    print("| samples | seconds | copies found | originals wrongly joined |\n|---:|---:|---:|---:|")
    for sample_count in map(int, sys.argv[1:] or (10_000, 100_000)):
        thumbnails = make_thumbnails(sample_count)
        started_at = time.perf_counter()
        originals, copies = np.split(find_near_copies(compute_descriptors(thumbnails)), 2)
        seconds = time.perf_counter() - started_at
        joined_count = len(originals) - len(set(originals))
        print(f"| {sample_count:,} | {seconds:.1f} | {np.mean(originals == copies):.2%} | {joined_count} |")


if __name__ == "__main__":
    main()
