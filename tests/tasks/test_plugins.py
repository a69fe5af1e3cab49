import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from safetensors.torch import save_file

from tasks import plugins
from tasks.backbones import hub_architecture
from tasks.backbones.pretrained import download_weights
from tasks.colorizations.builtin import check_colorization
from tasks.models.network import Network
from tasks.recipe import Architecture, Candidate, Recipe
from tasks.runtime.errors import InputError

PLUGIN = """
import torch
from torch import nn

from tasks.plugins import register_backbone, register_colorization, register_head


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 8, 3)

    def forward(self, images):
        return self.convolution(images).relu()


def fit(features, labels, class_weights):
    return {"means": torch.stack([features[labels == index].mean(0) for index in range(len(class_weights))])}


register_backbone("tiny", Tiny)
register_head("centroid", fit, lambda parameters, features: -torch.cdist(features, parameters["means"]))
register_colorization("contrast", lambda stacks: 128 + stacks[:, :1] - stacks[:, 1:2])
register_colorization("five", lambda stacks: torch.cat([stacks, stacks[:, :2]], 1))
"""
SETTINGS = """
backbones = ["tiny"]
colorizations = ["contrast", "five"]
folds = 2
method = "average_all"
recipe = { size = 16, epochs = 2, batch = 8, heads = ["linear", "centroid"] }
"""


pytestmark = pytest.mark.usefixtures("restore_plugin_tables")


def test_a_plugin_goes_from_run_to_export_to_predict(command, write_stripes, tmp_path, monkeypatch):
    def run_process(*arguments):
        code = f"import sys; sys.path += {sys.path!r}; from search.cli import main; main()"
        return subprocess.run(
            [sys.executable, "-c", code, *arguments], cwd=tmp_path, capture_output=True, text=True
        )

    write_stripes(tmp_path / "data")
    write_stripes(tmp_path / "new", seed=1)
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / "settings.toml").write_text(SETTINGS)
    plugin = "--plugin", tmp_path / "plugin.py"
    result = command(
        "search.run",
        tmp_path / "data",
        "--out",
        tmp_path / "run",
        "--config",
        tmp_path / "settings.toml",
        *plugin,
    )
    assert result.returncode == 0, result.stderr
    assert command("ensemble.export", tmp_path / "run", "--out", tmp_path / "bundle", *plugin).returncode == 0

    for table, entries in plugins.get_plugins().items():
        for name in entries:
            del plugins._TABLES[table][name]
    monkeypatch.chdir(tmp_path)
    refused = command("ensemble.predict", "bundle", "new")
    assert refused.returncode == 2
    assert "the backbone 'tiny' and the head 'centroid', which this installation lacks" in refused.stderr

    # The working directory is on the path, so this is an installed package with an entry point.
    (metadata := tmp_path / "lab-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: lab\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[ensemble_search.plugins]\nlab = plugin\n")
    assert run_process("predict", "bundle", "new").returncode == 0
    table = pd.read_csv(tmp_path / "predictions.csv")
    assert (table["prediction"] == table["sample"].str.split("/").str[0]).mean() > 0.8


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: plugins.register_colorization("rgb", abs), "'rgb' is reserved"),
        (lambda: plugins.register_backbone("resnet34", torch.nn.Identity), "'resnet34' is reserved"),
        (lambda: plugins.register_head("a-b", min, max), "only letters, digits and underscores"),
        (lambda: plugins.load_plugins(["absent.py"]), "absent.py does not exist"),
    ],
)
def test_invalid_registrations_are_named(register, message):
    with pytest.raises(InputError, match=message):
        register()


def test_a_colorization_with_the_wrong_shape_is_refused_before_training():
    plugins.register_colorization("flat", lambda stacks: stacks.mean(1))
    with pytest.raises(InputError, match=r"to \(2, 16, 16\); expected \(samples, planes"):
        check_colorization("flat", 3)


def test_a_hub_backbone_is_rebuilt_from_its_stored_architecture(tmp_path, monkeypatch):
    reference = timm.create_model("test_vit", depth=2, num_classes=5, img_size=32).eval()
    config = {"mean": [0.4] * 3, "std": [0.2] * 3, "input_size": [3, 32, 32], "fixed_input_size": True}
    content = {
        "architecture": "test_vit",
        "num_classes": 5,
        "model_args": {"depth": 2},
        "pretrained_cfg": config,
    }
    (tmp_path / "config.json").write_text(json.dumps(content))
    save_file(reference.state_dict(), tmp_path / "model.safetensors")
    monkeypatch.setattr(
        hub_architecture, "try_to_load_from_cache", lambda _, name, **__: str(tmp_path / name)
    )
    name = "hf-hub:lab/model"
    architecture = hub_architecture.read_hub_architecture(name)
    candidate = Candidate(
        colorization="rgb", backbone=name, recipe=Recipe(size=32), seed=0, architecture=architecture
    )
    weights = download_weights(name)
    monkeypatch.delattr(hub_architecture, "try_to_load_from_cache")

    trunk = Network(Candidate.model_validate_json(candidate.model_dump_json()), 3, 2, weights).trunk
    images = 255 * torch.rand(2, 3, 32, 32)
    reference.reset_classifier(0)
    np.testing.assert_allclose(
        trunk(images).detach(), reference((images / 255 - 0.4) / 0.2).detach(), atol=0.01
    )
    assert candidate.name.startswith("rgb-hf-hub_lab_model-32px")


def test_a_stored_architecture_cannot_name_a_file():
    architecture = Architecture(
        name="test_vit", arguments='{"checkpoint_path": "a.pt"}', config='{"file": "b.pt"}'
    )
    assert ".pt" not in repr(hub_architecture.get_creation_options(architecture))
