from unittest.mock import Mock

import numpy as np
import pytest

from ensemble.artifacts.schema import Member
from search.config.settings import read_settings
from search.postprocessing.student import design_student
from search.storage.backbone_store import BackboneStore
from search.strategies.grid import list_grid_candidates
from tasks.colorizations.builtin import colorize_dataset
from tasks.data.dataset import Dataset
from tasks.formats.encoding import Encoding

# Two samples that differ only in which frame is bright.
STACKS = np.array([[200, 10, 10], [10, 200, 10]], np.uint8)[..., None, None].repeat(16, 2).repeat(16, 3)


def create_grid(kind, preset=None, **flags):
    names = ["a", "b"]
    encoding = Encoding(channels=3, bits=8, kind=kind)
    dataset = Dataset(names, names, names, None, names, {}, encoding, sizes=[(16, 16)] * 2)
    settings = read_settings(preset, None, flags)
    return list_grid_candidates(settings, dataset, BackboneStore()), dataset, settings


@pytest.mark.parametrize(
    ("kind", "expected"), [("image", "rgb"), ("lights", "percentile"), ("channels", "channels")]
)
def test_the_default_colorization_depends_on_the_kind(kind, expected):
    [candidate], *_ = create_grid(kind, backbones="resnet18")
    assert candidate.colorization == expected


def test_a_preset_without_colorizations_keeps_the_identity_of_channels():
    candidates, dataset, _ = create_grid("channels", preset="roenet")
    assert np.array_equal(colorize_dataset(candidates[0].colorization, STACKS, dataset.encoding), STACKS)


def test_the_student_sees_all_channels_if_a_member_does():
    candidates, dataset, settings = create_grid("channels", colorizations="percentile,channels", size=16)
    members = [
        Member(name=candidate.members["linear"], weight=0.5, temperature=1) for candidate in candidates
    ]
    profiler = Mock(dataset=dataset, measure_latency_ms=lambda *_, **__: 1)
    student = design_student(Mock(members=members, ms=1), candidates, settings, BackboneStore(), profiler)
    assert student.colorization == "channels"
