"""reproduce.toml retrains the selected members of a run, and gives the same ensemble."""

import shutil
import tomllib

import numpy as np
import pytest

import ensemble
from ensemble.pool.readers import read_pool
from search import InputError, run_search
from tests.conftest import run_jobs_in_driver

SETTINGS = """
backbones = ["resnet18"]
folds = 2
seed = 3
method = "average_all"
max_members = 4
groups = 'p(\\d)_'
[recipe]
size = 16
drop_stages = 3
[recipes.tuned]
epochs = 1
batch = 8
wobble = 10
[recipes.frozen]
frozen = true
refit = true
zoom = 1.5
heads = ["kernel_rbf"]
[recipes.other]
frozen = true
heads = ["ridge", "probe"]
"""

pytestmark = pytest.mark.usefixtures("without_ray")


@pytest.fixture(scope="module")
def original(stripes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    (directory / "settings.toml").write_text(SETTINGS)
    with run_jobs_in_driver():
        run_search(stripes, directory / "run", config=directory / "settings.toml", budget="1h")
    return directory / "run"


def test_the_settings_file_reproduces_the_logits_and_the_predictions(original, stripes, tmp_path):
    config = original / "reproduce.toml"
    assert "budget" not in tomllib.loads(config.read_text())
    run_search(stripes, tmp_path, config=config)
    expected, actual = ensemble.load(original), ensemble.load(tmp_path)
    assert {models.candidate.recipe.frozen for models in expected.models.values()} == {True, False}
    assert actual.ensemble.members == expected.ensemble.members
    names = [member.name for member in expected.ensemble.members]
    np.testing.assert_array_equal(
        read_pool(tmp_path).get_member_logits(names), read_pool(original).get_member_logits(names)
    )
    np.testing.assert_array_equal(actual.predict_proba(stripes), expected.predict_proba(stripes))
    assert (tmp_path / "reproduce.toml").read_text() == config.read_text()


def test_other_pretrained_weights_and_conflicting_flags_are_refused(original, stripes, tmp_path):
    config = tmp_path / "edited.toml"
    text = (original / "reproduce.toml").read_text()
    digest = tomllib.loads(text)["reproduce"]["pretrained"]["weights/resnet18"]
    config.write_text(text.replace(digest, "0123"))
    with pytest.raises(InputError, match=f"resnet18 to the digest 0123, but those found have {digest}"):
        run_search(stripes, tmp_path / "run", config=config)
    with pytest.raises(InputError, match="epochs has no effect"):
        run_search(stripes, tmp_path / "run", config=config, epochs=2)


def test_select_rewrites_the_file_unless_it_was_edited(original, command, tmp_path):
    run = shutil.copytree(original, tmp_path / "run")
    config = run / "reproduce.toml"
    command("ensemble.select", run, "--max-members", 1)
    assert len(tomllib.loads(config.read_text())["reproduce"]["members"]) == 1
    config.write_text(edited := config.read_text() + "# Edited.\n")
    result = command("ensemble.select", run)
    assert result.returncode == 0
    assert "reproduce.toml exists and is not an unmodified" in result.stderr
    assert config.read_text() == edited
