import io
import json
import shutil
import subprocess
import sys

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from matplotlib.figure import Figure

from tasks.io.atomic import check_output, create_output_list, is_output, remove_partial_files, write_atomic
from tasks.io.output_kinds import tag_png
from tasks.io.parquet import write_parquet
from tasks.runtime.errors import InputError

SAMPLES = pa.table({"sample": ["a"], "label": ["cat"], "group": ["g"], "fold": [0]})
RUN_RECORD = json.dumps(dict.fromkeys(["format", "classes", "folds", "fingerprint", "encoding", "versions"]))


def encode_figure():
    Figure((1, 1)).savefig(buffer := io.BytesIO(), dpi=128)
    return buffer.getvalue()


def encode_rgb():
    return bytes(imagecodecs.png_encode(np.zeros((4, 4, 3), np.uint8)))


@pytest.mark.parametrize(("encode", "kind"), [(encode_rgb, "colorization"), (encode_figure, "preview")])
def test_a_png_is_an_output_only_with_its_tag(tmp_path, encode, kind):
    content = encode()
    (path := tmp_path / "rgb.png").write_bytes(content)
    with pytest.raises(InputError, match="is not replaced"):
        write_atomic(path, tag_png(content, kind))
    assert path.read_bytes() == content
    path.write_bytes(tag_png(content, kind))
    assert is_output(path, kind)


def test_a_table_with_the_columns_of_an_output_needs_a_tag_or_a_run(tmp_path):
    pq.write_table(SAMPLES, path := tmp_path / "samples.parquet")
    (tmp_path / "fingerprint.parquet").touch()
    (tmp_path / "ray.log").write_text("A log of another program")
    (tmp_path / "run.json").write_text('{"format": 1}')
    for name, kind in ("samples.parquet", "samples"), ("ray.log", "log"):
        with pytest.raises(InputError, match="is not replaced"):
            check_output(tmp_path / name, kind)
    (tmp_path / "run.json").write_text(RUN_RECORD)  # A run of format 1 or 2.
    assert is_output(path, "samples")
    assert not is_output(shutil.copyfile(path, tmp_path / "backup.parquet"), "samples")
    write_parquet(path, SAMPLES)
    (tmp_path / "run.json").unlink()
    assert is_output(path, "samples")
    pq.write_table(pq.read_table(path).append_column("note", [["x"]]), path)
    assert not is_output(path, "samples")


def test_a_listed_table_is_replaced_until_one_of_its_values_is_edited(tmp_path):
    create_output_list(tmp_path)
    header = "sample,label,prediction,confidence,label_probability\n"
    for name, text in ("mistakes.csv", header + "a.png,cat,dog,0.9,0.1\n"), ("results.csv", "x\ncat\n"):
        for content in text.replace("cat", "cow"), text:
            write_atomic(tmp_path / name, content)
        (tmp_path / name).write_text(text.replace("cat", "dog"))
        with pytest.raises(InputError, match="is not replaced"):
            write_atomic(tmp_path / name, text)
        assert "cat" not in (tmp_path / name).read_text()


def test_an_untagged_table_in_a_run_with_a_list_is_an_output_only_if_it_is_listed(tmp_path):
    (tmp_path / "run.json").write_text(RUN_RECORD)
    pq.write_table(SAMPLES, tmp_path / "samples.parquet")
    create_output_list(tmp_path)
    pq.write_table(SAMPLES, tmp_path / "removed.parquet")
    assert is_output(tmp_path / "samples.parquet", "samples")
    assert not is_output(tmp_path / "removed.parquet", "removed")


def test_only_the_temporary_file_of_a_killed_write_is_removed(tmp_path):
    user_names = {".notes.partial", "download.0123abcd.partial", "video.partial"}
    for name in user_names:
        (tmp_path / name).write_text("user")
    code = (
        "import os, sys, pathlib; from tasks.io.atomic import write_atomic; "
        "os.fsync = lambda _: os._exit(1); write_atomic(pathlib.Path(sys.argv[1]), 'text')"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "run.json"])
    assert len(list(tmp_path.iterdir())) == 4
    remove_partial_files(tmp_path, tmp_path / "absent")
    assert {path.name for path in tmp_path.iterdir()} == user_names
