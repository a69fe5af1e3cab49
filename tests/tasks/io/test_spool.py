import numpy as np
import pytest

from tasks.colorizations.builtin import colorize_dataset
from tasks.data.dataset import load_dataset
from tasks.data.resize import Shape
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples


def is_mapped(array):
    return isinstance(array.base, np.memmap)


@pytest.mark.parametrize("colorization", ["rgb", "percentile"])
def test_large_data_is_memory_mapped_with_equal_values(write_stripes, tmp_path, monkeypatch, colorization):
    manifest = list_samples(write_stripes(tmp_path / "data"), Layout())

    def load_arrays():
        dataset = load_dataset(manifest, [Shape(16, "pad"), Shape(9, "pad")])
        stacks = list(dataset.stacks.values())
        return stacks + [colorize_dataset(colorization, stack, dataset.encoding) for stack in stacks]

    in_memory_arrays = load_arrays()
    monkeypatch.setattr("tasks.io.spool.MAX_IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr("tasks.colorizations.builtin.CHUNK_VALUE_COUNT", 2000)
    for in_memory, mapped in zip(in_memory_arrays, load_arrays(), strict=True):
        assert (is_mapped(in_memory), is_mapped(mapped)) == (False, True)
        np.testing.assert_array_equal(in_memory, mapped, strict=True)
