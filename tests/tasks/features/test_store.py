import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.features.store import FeatureStore
from tasks.formats.encoding import Encoding
from tasks.recipe import Candidate, Recipe

DIGESTS = list("abcdefgh")
FEATURES = np.arange(16, dtype=np.float32).reshape(8, 1, 1, 2)


def open_store(directory, colorization="rgb", seed=0, code="", weights="first", variant="", **fields):
    defaults = {"size": 16, "drop_stages": 2, "frozen": True, "heads": ("kernel_rbf",), "turns": 1}
    recipe = Recipe(**defaults | fields)
    candidate = Candidate(colorization=colorization, backbone="resnet18", recipe=recipe, seed=seed, code=code)
    return FeatureStore(directory, candidate, Encoding(channels=3, bits=8, kind="image"), weights, variant)


@pytest.fixture
def directory(tmp_path):
    for rows in slice(5), slice(5, None):
        open_store(tmp_path).write_shard(DIGESTS[rows], FEATURES[rows])
    return tmp_path


@settings(max_examples=10)
@given(st.permutations(range(8)), st.sets(st.integers(1, 7)), st.lists(st.integers(0, 7), min_size=1))
def test_features_follow_the_pixels_whatever_the_shards(tmp_path_factory, order, cuts, queries):
    store = open_store(tmp_path_factory.mktemp("store"))
    for rows in np.split(np.array(order), sorted(cuts)):
        store.write_shard([DIGESTS[row] for row in rows], FEATURES[rows])
    assert np.array_equal(store.read_features([DIGESTS[row] for row in queries]), FEATURES[queries])
    assert store.find_missing_rows(list("cxa")).tolist() == [1]


def test_other_heads_and_seeds_share_the_features(directory):
    store = open_store(directory, seed=5, heads=("ridge",), balance=1, refit=True)
    assert np.array_equal(store.read_features(DIGESTS), FEATURES)


@pytest.mark.parametrize(
    "changes",
    [{"colorization": "luma"}, {"fit": "squash"}, {"size": 32, "resolution": 16}, {"pooling": "depths"},
     {"drop_stages": 1}, {"mirror": True}, {"orientation": 1}, {"zoom": 2}, {"code": "edited"},
     {"weights": "second"}, {"variant": "test"}],
)  # fmt: skip
def test_another_extractor_does_not_share_them(directory, changes):
    assert len(open_store(directory, **changes).find_missing_rows(DIGESTS)) == 8


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-8] + b"12345678",
        lambda content: content[:40],
        lambda content: content.replace(b'"pixels"', b'"pixelz"'),
        lambda content: content.replace(b"resnet18", b"resnet1\\"),
        lambda content: content.replace(b"colorization", b"colorizatiom"),
    ],
)
def test_only_the_samples_of_a_damaged_shard_are_missing(directory, damage):
    path = max(directory.glob("features/*"), key=lambda path: path.stat().st_size)
    path.write_bytes(damage(path.read_bytes()))
    store = open_store(directory)
    assert store.find_missing_rows(DIGESTS).tolist() == [0, 1, 2, 3, 4]
    store.write_shard(DIGESTS[:5], FEATURES[:5])
    assert np.array_equal(store.read_features(DIGESTS), FEATURES)
