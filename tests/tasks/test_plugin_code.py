import importlib
import pickle
import sys
from pathlib import Path

import pytest
import torch
from ray import cloudpickle

from tasks import plugins
from tasks.colorizations.builtin import COLORIZATIONS
from tasks.recipe import Candidate, Recipe
from tasks.runtime.errors import InputError

PLUGIN = '''
from functools import cache, partial
from pathlib import Path

import lab_helpers
import numpy as np
import torch
from lab_helpers import invert
from torch import nn

from tasks.plugins import register_backbone, register_colorization, register_head

GAINS = {"red": 2, "kinds": {"a", "b", "c"}}
KERNEL = torch.tensor([1.5])
TABLE = np.array([7])
DATA_PATH = Path(__file__).with_name("table.npy")
UNUSED = 1
results = {}
call_count = 0


@torch.no_grad()
def colorize(stacks, offset, power=1):
    """Return the inverted stacks."""
    global call_count
    call_count += 1
    results[call_count] = DATA_PATH
    return invert(stacks) ** power * GAINS["red"] + offset + lab_helpers.BIAS + add_later(KERNEL) + TABLE[0]


@cache
def get_width():
    return 8


class Tiny(nn.Module):
    slope = 0.25

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, get_width(), 3)

    def forward(self, images):
        import lab_activations

        return lab_activations.activate(self.convolution(images)) * self.slope


def create_fit(scale):
    return lambda features, labels, class_weights: {"mean": scale * features.mean(0)}


register_colorization("inverted", partial(colorize, offset=10))
register_backbone("tiny", Tiny)
register_head("mean", create_fit(0.5), lambda parameters, features: features - parameters["mean"])


def add_later(values):
    return values + 3
'''
FILES = {
    "lab.py": PLUGIN,
    "lab_helpers.py": "BIAS = 4\nWHITE = 255\n\ndef invert(stacks):\n    return WHITE - stacks\n",
    "lab_activations.py": "def activate(values):\n    return values.relu()\n",
}
NAMES = "inverted", "tiny", ["ridge", "mean"]


@pytest.fixture
def load_plugin(tmp_path_factory, monkeypatch, restore_plugin_tables):
    """Return a function that loads the plug-in from a new directory, with one replacement in its files."""
    original_path = list(sys.path)

    def unload_modules():
        for name in FILES:
            sys.modules.pop(Path(name).stem, None)

    def load(old="", new=""):
        unload_modules()
        monkeypatch.setattr(sys, "path", list(original_path))
        directory = tmp_path_factory.mktemp("plugin")
        assert old in "".join(FILES.values())
        for name, text in FILES.items():
            (directory / name).write_text(text.replace(old, new))
        plugins.load_plugins([directory / "lab.py"])
        return directory

    yield load
    unload_modules()


def test_built_in_parts_have_no_digest(load_plugin):
    load_plugin()
    assert plugins.compute_code_digest("rgb", "resnet18", ["ridge", "kernel_rbf"]) == ""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ offset", "- offset"),
        ("offset=10", "offset=11"),
        ("power=1", "power=2"),
        ('"red": 2', '"red": 3'),
        ("[1.5]", "[1.25]"),
        ("[7]", "[6]"),
        ("table.npy", "other.npy"),
        ("values + 3", "values + 2"),
        ("WHITE = 255", "WHITE = 250"),
        ("BIAS = 4", "BIAS = 5"),
        ("return 8", "return 9"),
        ("slope = 0.25", "slope = 0.5"),
        ("relu", "tanh"),
        ("create_fit(0.5)", "create_fit(0.6)"),
        ("features - parameters", "features + parameters"),
        ("offset=10))", "offset=10), ordered=False)"),
    ],
)
def test_the_digest_changes_with_the_behaviour(old, new, load_plugin):
    load_plugin()
    original = plugins.compute_code_digest(*NAMES)
    load_plugin(old, new)
    assert plugins.compute_code_digest(*NAMES) != original


@pytest.mark.parametrize(
    ("old", "new"),
    [("", ""), ("UNUSED = 1", "# A comment.\n\nUNUSED = 2"), ("the inverted stacks", "a negative")],
)
def test_the_digest_ignores_the_directory_comments_and_runtime_state(old, new, load_plugin):
    load_plugin()
    original = plugins.compute_code_digest(*NAMES)
    load_plugin(old, new)
    COLORIZATIONS["inverted"].colorize(torch.zeros(1))
    assert plugins.compute_code_digest(*NAMES) == original


def test_a_worker_gets_the_same_code_without_the_files(load_plugin):
    directory = load_plugin(
        "        import lab_activations\n\n        return lab_activations.activate", "        return "
    )
    # An imported module, unlike a file that is run, is pickled by reference unless it is listed.
    (directory / "lab.py").write_text((directory / "lab.py").read_text().replace("@cache\n", ""))
    sys.path.remove(str(directory))
    sys.path.insert(0, str(directory))  # Another test may have loaded a plug-in of this name.
    importlib.import_module("lab")
    shipped = plugins.get_plugins()
    modules = plugins.list_plugin_modules(shipped)
    assert {module.__name__ for module in modules} == {"lab", "lab_helpers"}
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    content = cloudpickle.dumps(shipped)
    for module in modules:
        cloudpickle.unregister_pickle_by_value(module)
    digest = plugins.compute_code_digest(*NAMES)
    sys.path.remove(str(directory))
    for module in modules:
        del sys.modules[module.__name__]
    plugins.install_plugins(pickle.loads(content))
    assert COLORIZATIONS["inverted"].colorize(torch.zeros(1)).item() == 255 * 2 + 10 + 4 + 4.5 + 7
    assert plugins.compute_code_digest(*NAMES) == digest


def test_an_entry_point_may_name_a_function(tmp_path, monkeypatch, restore_plugin_tables):
    (tmp_path / "lab_setup.py").write_text(
        "from tasks.plugins import register_colorization\n"
        "def register():\n    register_colorization('absolute', abs)\n"
    )
    (metadata := tmp_path / "lab-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: lab\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[ensemble_search.plugins]\nlab = lab_setup:register\n")
    monkeypatch.syspath_prepend(tmp_path)
    plugins._load_entry_points.cache_clear()
    plugins.load_plugins()
    assert COLORIZATIONS["absolute"].colorize is abs


def test_a_stored_candidate_refuses_changed_code(load_plugin):
    load_plugin()
    code = plugins.compute_code_digest("inverted", "resnet18", ["linear"])
    candidate = Candidate(colorization="inverted", backbone="resnet18", recipe=Recipe(), seed=0, code=code)
    load_plugin("return 8", "return 9")  # Only the backbone, which the candidate does not use.
    plugins.check_registered(candidate, Path("weights"))
    load_plugin("offset=10", "offset=11")
    with pytest.raises(InputError, match="has changed since weights was trained"):
        plugins.check_registered(candidate, Path("weights"))
    plugins.check_registered(candidate.model_copy(update={"code": ""}), Path("weights"))
