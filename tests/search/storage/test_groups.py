import pandas as pd
import pytest
from PIL import Image

from ensemble.artifacts.run_record import read_run_record
from search.storage import run_data
from tasks.grouping.record import Grouping


@pytest.fixture
def data(write_stripes, tmp_path):
    directory = write_stripes(tmp_path / "data", each=20)
    for index, path in enumerate(sorted(directory.glob("*/*.png"))):
        Image.open(path).transpose(Image.Transpose.ROTATE_180).save(
            path.with_name(f"{index}.jpg"), quality=95
        )
    return directory


def test_near_copies_share_a_fold_and_the_run_resumes(command, data, tiny, tmp_path):
    arguments = "search.run", data, "--out", tmp_path / "run", "--config", tiny
    result = command(*arguments)
    assert "The images suggest 40 near copies" in result.stderr
    samples = pd.read_parquet(tmp_path / "run/samples.parquet").set_index("sample")
    for index, path in enumerate(sorted(data.glob("*/*.png"))):
        original, copy = (samples.loc[f"{path.parent.name}/{name}"] for name in (path.name, f"{index}.jpg"))
        assert original.equals(copy)
    resumed = command(*arguments)
    assert (resumed.returncode, resumed.stdout) == (0, result.stdout)


def test_a_stored_run_without_groups_keeps_its_folds(command, data, tiny, tmp_path, monkeypatch):
    arguments = "search.run", data, "--out", tmp_path / "run", "--config", tiny
    with monkeypatch.context() as patch:
        patch.setattr(run_data, "infer_groups", lambda dataset, *_, **__: (dataset, Grouping()))
        assert command(*arguments).returncode == 0
    record = read_run_record(tmp_path / "run").model_copy(update={"grouping": None})  # As in format 1.
    (tmp_path / "run/run.json").write_text(record.model_dump_json())
    stored = pd.read_parquet(tmp_path / "run/samples.parquet")
    assert command(*arguments).returncode == 0
    assert pd.read_parquet(tmp_path / "run/samples.parquet").equals(stored)
    assert command(*arguments, "--groups", "none").returncode == 0
