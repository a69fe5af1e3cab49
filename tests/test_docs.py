"""The manual's commands and programs run as written, on tiny data and with their training cut short."""

import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from search import cli
from search.config.settings import read_settings
from search.execution.local import LocalExecutor
from search.pipeline import run_pipeline
from search.strategies.budget import Budget
from tasks.backbones import pretrained
from tasks.colorizations import builtin as colorizations
from tasks.data.synthetic import render_shells
from tasks.plugins import load_plugins
from tasks.recipe import Candidate, Recipe
from tasks.runtime.cli import run_cli
from tasks.training.runner import TrialRunner
from tasks.training.trial import Split
from tests.trials import run_trials

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND_PATTERN = re.compile(
    r"^\s*(?:ensemble-search|python -m (?:search|ensemble|tasks)\.) ?(.*)", re.MULTILINE
)


def list_code_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


def list_commands(page):
    return [
        shlex.split(line, comments=True)
        for block in list_code_blocks(page, "sh")
        for line in COMMAND_PATTERN.findall(block)
    ]


def read_reduced_settings(preset, config, flags):
    settings = read_settings(preset, config, flags | {"size": 16, "epochs": 1, "folds": 2})
    changes = {"backbones": ("resnet18",), "seeds": 1, "recipe": settings.recipe | {"drop_stages": 2}}
    changes["colorizations"] = settings.colorizations[:2]
    return settings.model_copy(update=changes) if settings.is_grid else settings


@pytest.fixture
def docs_directory(tmp_path, monkeypatch, write_stripes, single_core):
    """A working directory with the data that the pages name. A budgeted search ends at its first member."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("search.api.read_settings", read_reduced_settings)
    monkeypatch.setattr("search.pipeline.run_pipeline", partial(run_pipeline, executor=LocalExecutor()))
    monkeypatch.setattr(Budget, "is_past_deadline", lambda budget: budget.has_member and budget.has_member())
    monkeypatch.setattr("search.strategies.portfolio.count_core_seconds", lambda _: -1)
    monkeypatch.setattr("search.strategies.default_space.LARGE_BACKBONES", ())
    monkeypatch.setattr("search.strategies.default_space.BACKBONES", ("resnet18",))
    monkeypatch.setattr("search.postprocessing.student.MAX_EPOCHS", 3)
    write_stripes(tmp_path / "cells")
    shutil.copytree("cells/red", "new")
    for file in write_stripes(tmp_path / "cell_images", 12, ("Parasitized", "Uninfected")).glob("*/*"):
        file.rename(file.with_name(file.name.replace("p", "C", 1)))
    Path("NCSU-CUB Foram Images 01").symlink_to(render_shells(tmp_path / "shells", 28, 16))
    for placeholder in "DATA", "TEST", "NEW":
        Path(placeholder).symlink_to("cell_images")
    Path("docs").symlink_to(ROOT / "docs")


@pytest.fixture
def run_commands(docs_directory, monkeypatch, capsys):
    def run(page):
        monkeypatch.setattr("search.cli.run_cli_and_exit", run_cli)
        for words in list_commands(page):
            monkeypatch.setattr("sys.argv", ["ensemble-search", *words])
            with pytest.raises(SystemExit) as exit_info:
                cli.main()
            assert exit_info.value.code == 0, (words, capsys.readouterr().err)

    return run


# The commands of cluster.md need a cluster: `make test-cluster` and `make test-slurm`.
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if list_commands(page) and page.stem not in ("cluster", "tutorial")],
    ids=lambda page: page.name,
)
def test_the_commands_of_a_page_succeed_in_turn(run_commands, page):
    run_commands(page)


def test_the_tutorial_leads_from_a_sheet_to_a_figure(run_commands, capsys):
    page = ROOT / "docs/tutorial.md"
    data_program, figure_program = list_code_blocks(page, "python")
    exec(data_program, {})
    run_commands(page)
    assert "28 groups" in capsys.readouterr().out
    exec(figure_program, variables := {})
    assert variables["test"]["patient"].value_counts().tolist() == [8] * 12
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")
    assert all(map(Path.is_file, [Path("preview.png"), Path("runs/smears/reproduce.toml")]))


def test_the_search_from_python(docs_directory, capsys):
    labels = np.arange(24) % 2
    images = np.random.default_rng(0).integers(100, size=(24, 16, 16, 3), dtype=np.uint8)
    images[labels == 1] += 100
    (program,) = list_code_blocks(ROOT / "docs/search.md", "python")
    exec(program, {"images": images, "labels": labels, "patients": np.arange(24) // 4})
    assert len(re.findall("'[01]'", capsys.readouterr().out)) == 24


def test_the_estimator_example(docs_directory):
    labels = np.arange(24) % 2
    images = np.random.default_rng(0).integers(100, size=(24, 16, 16, 3), dtype=np.uint8)
    variables = {"images": images, "labels": labels, "patients": np.arange(24) // 4}
    exec(*list_code_blocks(ROOT / "docs/workflow.md", "python"), variables)
    assert (len(variables["scores"]), variables["predicted"].shape) == (2, (24,))


def test_the_plugin_example_registers_working_parts(restore_plugin_tables, tmp_path):
    (tmp_path / "lab.py").write_text("\n".join(list_code_blocks(ROOT / "docs/extending.md", "python")))
    load_plugins([tmp_path / "lab.py"])
    stack = np.float32([1, 2, 6]).reshape(1, 3, 1, 1)
    assert colorizations.render_first_view("extremes", stack, lights=True).ravel().tolist() == [1, 3, 6]
    recipe = Recipe(size=16, frozen=True, heads=("centroid",))
    candidate = Candidate(colorization="extremes", backbone="small_cnn", recipe=recipe, seed=0)
    labels = np.arange(8) % 2
    channels = np.broadcast_to(np.uint8(200 * labels[:, None, None, None]), (8, 3, 16, 16)).copy()
    split = Split(labels, np.arange(8) // 4, 2, np.arange(8))
    runner = TrialRunner(torch.device("cpu"))
    [trial] = run_trials(runner, candidate, [0], split, channels, pretrained.download_weights("small_cnn"))
    assert trial.logits["centroid"].argmax(axis=1).tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
