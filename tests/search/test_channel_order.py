"""A run reads channels by name in --test data and in updates."""

import json

import numpy as np

from tests.tasks.discovery.test_ambiguity import write_rows
from tests.tasks.image_files import make_noise, write_image


def write_table(root, name, channels, indices):
    """Write samples whose bright channel is DNA in class a, and Actin in class b."""
    for index in indices:
        for position, channel in enumerate(("DNA", "Actin")):
            offset = np.uint8(150 if position == index % 2 else 0)
            write_image(root / f"{index}_{channel}.png", make_noise([index, position], max_value=99) + offset)
    rows = [[*(f"{index}_{channel}.png" for channel in channels), "ab"[index % 2]] for index in indices]
    return write_rows(root / name, [*(f"FileName_{channel}" for channel in channels), "label"], *rows)


def test_swapped_columns_change_neither_the_test_score_nor_the_stored_samples(command, tmp_path):
    data = tmp_path / "data"
    config = tmp_path / "settings.toml"
    config.write_text('[recipe]\nsize = 16\ndrop_stages = 3\nturns = 1\nfrozen = true\nheads = ["ridge"]\n')
    test = write_table(data, "test.csv", ["Actin", "DNA"], range(30, 38))
    options = ["--out", tmp_path / "run", "--test", test, "--config", config, "--folds", 2]
    for channels, count in (["DNA", "Actin"], 16), (["Actin", "DNA"], 18):
        table = write_table(data, "train.csv", channels, range(count))
        result = command(
            "search.run", table, *options, "--backbones", "resnet18", "--colorizations", "channels"
        )
        assert result.returncode == 0, result.stderr
        assert json.loads((tmp_path / "run/ensemble.json").read_text())["test"]["accuracy"] == 1
    [update] = json.loads((tmp_path / "run/run.json").read_text())["updates"]
    assert (update["added"], update["removed"]) == (2, 0)
