import pytest

TINY = """
backbones = ["resnet18"]
folds = 2
[recipe]
size = 16
drop_stages = 2
epochs = 3
batch = 8
"""


@pytest.fixture(scope="session")
def stripes(write_stripes, tmp_path_factory):
    return write_stripes(tmp_path_factory.mktemp("data") / "stripes")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A settings file for trials that take a fraction of a second."""
    file = tmp_path_factory.mktemp("settings") / "tiny.toml"
    file.write_text(TINY)
    return file
