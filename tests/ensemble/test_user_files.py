"""No command replaces a file that it did not write."""

import ast
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from ensemble.export import export_bundle
from tasks.io.atomic import write_atomic
from tasks.runtime.errors import InputError

LABELS = "path,label\na.png,cat\n"


def read_tree(directory):
    return {
        path: path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in directory.rglob("*")
        if path.name != ".lock"
    }


@pytest.fixture
def run(image_run, tmp_path):
    return shutil.copytree(image_run, tmp_path / "run")


@pytest.fixture
def assert_refused(command, tmp_path, monkeypatch):
    """Return a function that asserts that a command names `path`, starts no work and changes no file."""

    def check(path, *arguments):
        before = read_tree(tmp_path)
        with monkeypatch.context() as patches:
            for name in (
                "search.pipeline.load_dataset",
                "tasks.data.synthetic.render_shells",
                "tasks.diagnostics.summary.summarize_data",
                "ensemble.predict.load",
                "ensemble.export.load",
                "ensemble.pool.readers.read_pool",
            ):
                if arguments[0].partition(".")[0] == "search" or not name.startswith("search"):
                    patches.setattr(name, lambda *_, name=name, **__: pytest.fail(f"{name} was called"))
            result = command(*arguments)
        assert (result.returncode, result.stdout) == (2, "")
        assert str(path) in result.stderr
        assert read_tree(tmp_path) == before

    for module in "search.pipeline", "ensemble.predict", "ensemble.export", "ensemble.select":
        __import__(module)  # Before the patches, which an import would copy.
    return check


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((name, []) for name in ("report.html", "mistakes.csv", "run.json", "ensemble.json", "search.json")),
        *(
            (name, [])
            for name in ("times.json", "samples.parquet", "fingerprint.parquet", "pictures.parquet")
        ),
        *(
            (name, [])
            for name in (
                "ray.log",
                "outputs.json",
                "logits",
                "logits/pool.parquet",
                "distilled/ensemble.json",
            )
        ),
        ("weights/resnet18-pretrained.safetensors", []),
        ("test.csv", ["--test", "held-out"]),
        ("paper.md", ["--preset", "roenet"]),
        ("distilled/notes.txt", ["--distill"]),
    ],
)
def test_a_search_refuses_a_user_file_with_an_output_name(
    assert_refused, image_directories, tmp_path, name, flags
):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text(LABELS)
    expected_path = path.parent if name.startswith("distilled") else path
    assert_refused(expected_path, "search.run", image_directories[0], "--out", tmp_path, *flags)


def test_the_demo_refuses_before_it_renders(assert_refused, tmp_path):
    (tmp_path / "report.html").write_text("<!doctype html><html></html>")
    assert_refused(tmp_path / "report.html", "search.run", "--demo", "--out", tmp_path)


def test_a_remote_search_names_the_address(assert_refused, image_directories, tmp_path, monkeypatch):
    from contextlib import nullcontext

    from search.storage.backend import Store

    (tmp_path / "report.html").write_text(LABELS)
    monkeypatch.setattr("search.pipeline.lock_run_directory", lambda out: nullcontext(Store(tmp_path, out)))
    assert_refused("s3://lab/run/report.html", "search.run", image_directories[0], "--out", "s3://lab/run")


def test_a_bundle_is_not_an_output_of_search_or_select(assert_refused, run, image_directories, tmp_path):
    export_bundle(run, bundle := tmp_path / "bundle")
    assert_refused(bundle, "search.run", image_directories[0], "--out", bundle)
    assert_refused(bundle, "ensemble.select", run, "--out", bundle / "ensemble.json")
    assert not (bundle / ".lock").exists()


def test_single_outputs_replace_neither_user_files_nor_other_kinds(
    assert_refused, run, image_directories, tmp_path
):
    (tmp_path / "labels.csv").write_text(LABELS)
    (tmp_path / "notes.json").write_text('{"members": ["a"]}')
    (tmp_path / "link.png").symlink_to(tmp_path / "absent")
    image = shutil.copyfile(next(image_directories[0].glob("*/*.png")), tmp_path / "rgb.png")
    for name in "labels.csv", "notes.json", "link.png", "rgb.png", "run/run.json":
        out = tmp_path / name
        assert_refused(out.stem, "ensemble.predict", run, image_directories[1], "--out", out)
        assert_refused(out, "ensemble.select", run, "--out", out)
        assert_refused(out, "tasks.check", image_directories[0], "--pictures", out)
    assert_refused(image, "tasks.colorize", next(image_directories[1].glob("*/*.png")), "--out", tmp_path)
    (tmp_path / "p-counts.csv").write_text("group,samples\na,3\n")
    arguments = run, image_directories[1], "--by", r"p\d", "--out", tmp_path / "p.csv"
    assert_refused(tmp_path / "p-counts.csv", "ensemble.predict", *arguments)


def test_predictions_replace_earlier_predictions(command, run, image_directories, tmp_path):
    flags = ["--by", r"p\d", "--min-confidence", 0.6]
    for data, options, row_count in (
        (image_directories[1], flags, 24),
        (image_directories[0], flags, 48),
        (image_directories[1], [], 24),
    ):
        assert command("ensemble.predict", run, data, "--out", tmp_path / "p.csv", *options).returncode == 0
        assert len((tmp_path / "p.csv").read_text().splitlines()) == 1 + row_count


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"sample,prediction,confidence,p_a,p_b,{column}\nx.png,a,0.75,0.75,0.25,{cell}\n"
            for column, cell in [("label", "b"), ("review", "ok"), ("group", "slide1"), ("p_value", "0.05")]
        ),
        "sample,prediction,confidence,p_a,p_b\nx.png,a,0.75,0.75,0.25,no header\n",
        "sample,prediction,confidence,p_a,p_b\nx.png,b,0.75,0.75,0.25\n",
        "sample,prediction,confidence,p_a,p_b,review\nx.png,a,0.75,0.75,0.25,True\n",
    ],
)
def test_annotated_predictions_belong_to_the_user(
    assert_refused, image_run, image_directories, tmp_path, text
):
    (out := tmp_path / "p.csv").write_text(text)
    assert_refused(out, "ensemble.predict", image_run, image_directories[1], "--out", out)


@pytest.mark.parametrize(
    ("name", "old", "new"), [("report.html", "<h1>", "<h1>My "), ("mistakes.csv", "\n", ",x\n")]
)
def test_an_edited_report_belongs_to_the_user(assert_refused, command, run, name, old, new):
    assert [command("ensemble.select", run).returncode for _ in range(2)] == [0, 0]
    (run / name).write_text((run / name).read_text().replace(old, new))
    assert_refused(run / name, "ensemble.select", run)


def test_images_are_replaced_until_the_user_edits_them(assert_refused, command, image_directories, tmp_path):
    first, second, *_ = image_directories[0].glob("*/*.png")
    for image in first, second:
        assert (
            command("tasks.check", image_directories[1], "--pictures", tmp_path / "sheet.png").returncode == 0
        )
        assert command("tasks.colorize", image, "--out", tmp_path).returncode == 0
        assert Image.open(tmp_path / "rgb.png").tobytes() == Image.open(image).tobytes()
    assert_refused(tmp_path / "rgb.png", "tasks.colorize", tmp_path / "rgb.png", "--out", tmp_path)
    Image.open(tmp_path / "sheet.png").rotate(180).save(tmp_path / "sheet.png")
    assert_refused(
        tmp_path / "sheet.png", "tasks.check", image_directories[1], "--pictures", tmp_path / "sheet.png"
    )


def test_export_keeps_user_files_in_a_bundle(assert_refused, run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "ensemble.onnx.exporter.write_onnx", lambda path: (path / "model.onnx").write_text("graph")
    )
    for index, name in enumerate(["model.onnx", "run.json", "link"]):
        for _ in range(2):
            export_bundle(run, bundle := tmp_path / str(index), onnx=True)
        if name == "link":
            (bundle / name).symlink_to(run)
        else:
            (bundle / name).write_text(LABELS)
        assert_refused(name, "ensemble.export", run, "--out", bundle)


def test_export_does_not_trust_the_manifest_of_another_tool(assert_refused, run, tmp_path):
    (out := tmp_path / "site").mkdir()
    (out / "app.js").write_text("main()")
    for manifest in {"files": ["app.js"]}, {"format": 1, "files": ["app.js"]}:
        (out / "bundle.json").write_text(json.dumps(manifest))
        assert_refused(out, "ensemble.export", run, "--out", out)


def test_the_writer_refuses_without_an_earlier_check(tmp_path):
    write_atomic(path := tmp_path / "new-kind.txt", "first")
    for content in "second", '{"format": 1, "completed_at": {}}':
        with pytest.raises(InputError, match="is not replaced"):
            write_atomic(path, content)
    assert read_tree(tmp_path) == {path: b"first"}


def test_no_other_module_writes_or_deletes_files():
    """A new writer must call `write_atomic`, or be listed here with the reason why it is safe."""
    allowed = {
        "tasks/io/atomic.py",
        "tasks/data/synthetic.py",  # A new directory.
        "ensemble/artifacts/bundle.py",  # A temporary directory, which moves after `check_replaceable`.
        "ensemble/onnx/exporter.py",  # Into that directory.
        "ensemble/artifacts/student_versions.py",  # Renames to unused names.
        "search/execution/ray/session.py",  # Ray's temporary directory.
        "search/storage/backend.py",  # The lock, the working copy and trial files.
        "search/storage/lease.py",
        "search/covariates.py",  # Trial files, through `Store.delete_file`.
        "tasks/discovery/containers/parquet.py",  # The temporary staging directory.
        "search/updates/transaction.py",  # RUN/.update, and trial files.
        "search/updates/update.py",  # Feature shards.
        "tasks/data/sample_cache.py",  # Its own shards.
        "ensemble/inference/counts.py",  # Outdated proportions.
        "ensemble/explanation/gallery.py",  # Pictures that `is_output` recognizes.
        "search/storage/run_directory.py",  # Trial files, through `Store.delete_file`.
    }
    calls = {
        "write_text",
        "write_bytes",
        "unlink",
        "rmtree",
        "rename",
        "copyfile",
        "delete_file",
        "save_file",
    }
    root = Path(__file__).parents[2]
    writers = {
        path.relative_to(root).as_posix()
        for package in ("tasks", "ensemble", "search")
        for path in (root / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in calls
    }
    assert {"tasks/io/atomic.py"} <= writers <= allowed


def test_select_does_not_replace_the_ensemble_of_another_run(assert_refused, image_run, run):
    assert_refused(run / "ensemble.json", "ensemble.select", image_run, "--out", run / "ensemble.json")


def test_an_image_output_is_not_written_where_it_would_be_read_as_data(
    assert_refused, write_stripes, tmp_path
):
    data = write_stripes(tmp_path / "data", 2)
    assert_refused(data / "red/new.png", "tasks.check", data, "--pictures", data / "red/new.png")
    assert_refused(data / "red", "tasks.colorize", data / "red", "--out", data / "red")
