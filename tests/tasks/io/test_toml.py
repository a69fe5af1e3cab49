import tomllib

from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.io.toml import format_toml

SCALARS = st.text() | st.booleans() | st.integers(-(2**62), 2**62) | st.floats(-1e30, 1e30)
TABLES = st.recursive(
    st.dictionaries(st.text(), SCALARS | st.lists(SCALARS, max_size=3), max_size=3),
    lambda tables: st.dictionaries(st.text(), SCALARS | tables | st.lists(tables, max_size=2), max_size=3),
    max_leaves=4,
)


@settings(max_examples=15)
@given(TABLES)
def test_the_standard_library_reads_the_same_values(table):
    assert tomllib.loads(format_toml(table)) == table
