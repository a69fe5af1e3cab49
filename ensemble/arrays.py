"""Array types and slicing into blocks. Shapes are documented at each argument."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool]


def slice_blocks(item_count: int, item_size: int, block_size: int = 2**17) -> list[slice]:
    """Return slices of at most `block_size` values, or one item, so that temporaries stay in the cache."""
    step = max(1, block_size // item_size)
    return [slice(start, start + step) for start in range(0, item_count, step)]
