import os
import sys
from unittest.mock import Mock

import pytest

from search.api import run_search
from search.config.settings import read_settings
from search.execution.ray.session import connect_ray
from tasks.runtime.errors import InputError


def read_settings_text(tmp_path, text, encoding="utf-8", **flags):
    (tmp_path / "s.toml").write_bytes(text.encode(encoding))
    return read_settings(None, tmp_path / "s.toml", flags)


@pytest.mark.parametrize(("text", "seconds"), [("60s", 60), ("10m", 600), ("1h30m", 5400), (" 1.5 Min", 90)])
def test_a_budget_is_parsed_to_seconds(text, seconds):
    assert read_settings(None, None, {"budget": text}).budget == seconds


def test_flags_override_every_recipe_of_a_preset():
    settings = read_settings(
        "foraminifera", None, {"size": 32, "epochs": 1, "backbones": "a, b,a", "seeds": None}
    )
    assert (settings.backbones, settings.seeds) == (("a", "b"), 10)
    recipes = settings.get_named_recipes(side=450)
    assert {
        name: (recipe.size, recipe.epochs, recipe.stretch, recipe.batch) for name, recipe in recipes.items()
    } == {
        "plain": (32, 1, 1, 30),
        "DA": (32, 1, 2, 30),
    }


@pytest.mark.parametrize("key", ["preset", "out", "test", "demo", "config", "data"])
def test_flags_that_are_not_settings_are_rejected_in_a_file(tmp_path, key):
    with pytest.raises(InputError, match=rf"{key} in .*s\.toml: no such setting"):
        read_settings_text(tmp_path, f'{key} = "roenet"')


@pytest.mark.parametrize(
    ("text", "flag", "expected"),
    [
        ("", None, "variable:1"),
        ('address = "file:1"', None, "file:1"),
        ('address = "local"', None, None),
        ('address = "file:1"', "flag:1", "flag:1"),
        ('address = "file:1"', "local", None),
    ],
)
def test_address_precedence_is_flag_then_file_then_variable(tmp_path, monkeypatch, text, flag, expected):
    monkeypatch.setenv("RAY_ADDRESS", "variable:1")
    (tmp_path / "s.toml").write_text(text)
    run_pipeline = Mock(return_value=[])
    monkeypatch.setitem(sys.modules, "search.pipeline", Mock(run_pipeline=run_pipeline))
    run_search("data", "out", config=tmp_path / "s.toml", address=flag)
    assert run_pipeline.call_args.args[2].address == expected


def test_ray_address_is_unset_while_joining_a_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "variable:1")
    for name in "ray", "ray.tune":
        monkeypatch.setitem(sys.modules, name, Mock(is_initialized=lambda: False))
    calls = []
    monkeypatch.setattr(
        "search.execution.ray.session._join_cluster",
        lambda address: calls.append((address, os.getenv("RAY_ADDRESS"))),
    )
    with connect_ray("auto", tmp_path / "ray.log"):
        assert calls == [("auto", None)]
    assert os.environ["RAY_ADDRESS"] == "variable:1"


def test_an_invalid_address_from_the_variable_names_the_variable(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://variable:1")
    with pytest.raises(InputError, match=r"^RAY_ADDRESS: run the command on a node"):
        read_settings(None, None, {})


def test_a_byte_order_mark_and_crlf_are_accepted(tmp_path):
    text = 'positive = "Zoë"\n[recipe]\nmirror = true\n'
    assert read_settings_text(tmp_path, text.replace("\n", "\r\n"), "utf-8-sig") == read_settings_text(
        tmp_path, text
    )


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("seeds = 2", "utf-16", "is not UTF-8"),
        ("seeds = ", "utf-8", "is not valid TOML.*line 1|is not valid TOML.*end of document"),
        ("seds = 2", "utf-8", "seds in .*: no such setting"),
        ("recipe.epocs = 2", "utf-8", "epocs in .*: no such setting"),
        ("recipe.rate = -1", "utf-8", "rate in .*: Input should be greater than 0"),
        ("recipe.frozen = true", "utf-8", 'set neck = 0 and heads = \\["ridge"\\]'),
    ],
)
def test_an_invalid_file_raises_a_descriptive_error(tmp_path, text, encoding, message):
    with pytest.raises(InputError, match=message):
        read_settings_text(tmp_path, text, encoding)


def test_recipe_values_are_converted_to_their_field_types(tmp_path):
    assert (
        repr(read_settings_text(tmp_path, 'recipe = {size = "32", epochs = 5.0}').recipe)
        == "{'size': 32, 'epochs': 5}"
    )


def test_preset_classes_are_case_insensitive_and_optional():
    roenet, foraminifera = read_settings("roenet", None, {}), read_settings("foraminifera", None, {})
    assert roenet.resolve_class_names(("PARASITIZED", "Uninfected"))[0].positive == "PARASITIZED"
    assert foraminifera.resolve_class_names(("X_G-ruber", "X_Others"))[0].unscored == ("X_Others",)
    settings, notes = roenet.resolve_class_names(("cat", "dog"))
    assert settings.positive is None
    assert "'parasitized', which the data lacks" in notes[0]


def test_an_unknown_class_in_a_config_file_is_an_error(tmp_path):
    with pytest.raises(InputError, match="name the class 'bird'; the data has cat, dog"):
        read_settings_text(tmp_path, 'positive = "bird"').resolve_class_names(("cat", "dog"))


@pytest.mark.parametrize(("flag_value", "address"), [("local", None), ("", None), ("auto", "auto")])
def test_a_local_address_selects_the_private_instance(flag_value, address):
    assert read_settings(None, None, {"address": flag_value}).address == address
