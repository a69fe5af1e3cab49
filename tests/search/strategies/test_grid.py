from unittest.mock import Mock

import numpy as np
import pytest

from ensemble.artifacts.schema import Member
from search.config.settings import read_settings
from search.postprocessing.student import design_student
from search.storage.backbone_store import BackboneStore
from search.storage.backend import Store
from search.storage.run_data import RunData
from search.storage.run_directory import RunDirectory
from search.strategies.grid import GridSearch
from tasks.colorizations.builtin import colorize_dataset
from tasks.data.dataset import Dataset
from tasks.data.resize import Shape
from tasks.formats.encoding import Encoding

# Two samples that differ only in which frame is bright.
STACKS = np.array([[200, 10, 10], [10, 200, 10]], np.uint8)[..., None, None].repeat(16, 2).repeat(16, 3)


def create_grid(directory, kind, preset=None, **flags):
    names = ["a", "b"]
    encoding = Encoding(channels=3, bits=8, kind=kind)
    dataset = Dataset(names, names, names, None, names, {Shape(16, "pad"): STACKS}, encoding)
    settings = read_settings(preset, None, flags)
    run = RunDirectory(Store(directory, directory), RunData(dataset, np.arange(2)), settings)
    return GridSearch(settings, BackboneStore(dataset, 16), run, lambda: 0)


@pytest.mark.parametrize(
    ("kind", "expected"), [("image", "rgb"), ("lights", "percentile"), ("channels", "channels")]
)
def test_the_default_colorization_depends_on_the_kind(tmp_path, kind, expected):
    (candidate,) = create_grid(tmp_path, kind, backbones="resnet18").candidates
    assert candidate.colorization == expected


def test_a_preset_without_colorizations_keeps_the_identity_of_channels(tmp_path):
    grid = create_grid(tmp_path, "channels", preset="roenet")
    planes = colorize_dataset(grid.candidates[0].colorization, STACKS, grid.backbone_store.dataset.encoding)
    assert np.array_equal(planes, STACKS)


def test_the_student_sees_all_channels_if_a_member_does(tmp_path):
    grid = create_grid(tmp_path, "channels", colorizations="percentile,channels", size=16)
    members = [
        Member(name=candidate.members["linear"], weight=0.5, temperature=1) for candidate in grid.candidates
    ]
    teacher = Mock(members=members, ms=1)
    student = design_student(
        teacher,
        grid.candidates,
        grid.settings,
        grid.backbone_store,
        Mock(measure_latency_ms=lambda *_, **__: 1),
    )
    assert student.colorization == "channels"
