import os

import pytest

from search.execution.ray.overrides import override_environment, replace_attributes


class Base:
    inherited = 1


class Derived(Base):
    defined = 2


def test_defined_and_inherited_attributes_are_restored_after_an_error():
    with pytest.raises(ZeroDivisionError), replace_attributes(Derived, inherited=0, defined=0):
        Derived.defined / Derived.inherited
    assert (Derived.inherited, Derived.defined) == (1, 2)
    assert "inherited" not in vars(Derived)


def test_a_missing_attribute_is_an_error_and_changes_nothing():
    with pytest.raises(AttributeError, match="missing"):
        replace_attributes(Derived, defined=0, missing=0).__enter__()
    assert Derived.defined == 2


def test_every_change_to_the_environment_is_undone(monkeypatch):
    monkeypatch.setenv("OVERRIDDEN", "original")
    monkeypatch.setenv("REMOVED", "original")
    expected = dict(os.environ)
    with override_environment({"OVERRIDDEN": "new"}):
        assert os.environ["OVERRIDDEN"] == "new"
        os.environ["ADDED"] = os.environ.pop("REMOVED")
    assert dict(os.environ) == expected
