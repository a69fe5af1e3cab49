import pytest

from tasks.recipe import Candidate, Recipe


def create_candidate(recipe, weights=""):
    return Candidate(colorization="rgb", backbone="resnet18", recipe=recipe, seed=3, weights=weights)


@pytest.mark.parametrize(
    ("fields", "weights", "expected_name", "expected_seed"),
    [
        ({}, "", "rgb-resnet18-64px-683fffba-s3-linear", 28041521597660714),
        (
            {"size": 224, "frozen": True, "heads": ["ridge"], "turns": 1},
            "",
            "rgb-resnet18-224px-2f2dd023-s3-ridge",
            54950511899909071,
        ),
        (
            {"rate": 1e-3, "wobble": 45, "neck": 128, "heads": ["vote", "elm"]},
            "0123456789ab",
            "rgb-resnet18-64px-e231eeb6-s3-vote",
            69346592875447785,
        ),
    ],
)
def test_member_names_and_seeds_equal_those_of_format_1(fields, weights, expected_name, expected_seed):
    candidate = create_candidate(Recipe(**fields), weights)
    assert next(iter(candidate.members.values())) == expected_name
    assert candidate.get_trial_seed(1) == expected_seed


def test_a_new_field_changes_the_name_only_when_it_differs_from_its_default():
    class ExtendedRecipe(Recipe, frozen=True):
        new_field: int = 0

    assert create_candidate(ExtendedRecipe(new_field=0)).name == create_candidate(Recipe()).name
    assert create_candidate(ExtendedRecipe(new_field=1)).name != create_candidate(Recipe()).name
