import pytest

from ensemble.artifacts.member_names import MemberName, parse_member_name


@pytest.mark.parametrize(
    ("name", "expected"),
    [("my-model-ridge", MemberName("my-model", "ridge")), ("model", MemberName("", "model"))],
)
def test_an_external_member_has_no_candidate_fields(name, expected):
    assert parse_member_name(name) == expected
