import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys
from base64 import b64decode
from dataclasses import replace
from html import unescape
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from ensemble.config import Selection
from ensemble.report.page import write_report
from ensemble.report.thumbnails import Thumbnail, write_thumbnail_table
from ensemble.scoring.fusion import fuse_logits
from ensemble.selection.build import build_ensemble
from tasks.runtime.errors import InputError
from tests.pools import Population, make_pool

pytestmark = pytest.mark.filterwarnings("error")

SCRIPT = "<script>alert(1)</script>"
CLASSES = SCRIPT, "=1+1", "../x", "$x^2$", "有孔虫\x01"
FILES = f'">{SCRIPT}.png', "=2+2.png", "../y.png"
RUN = {
    "classes": CLASSES,
    "folds": [0, 1, 2, 3, 4],
    "layout": {},
    "selection": {},
    "steered": [],
    "encoding": {"channels": 16, "bits": 8, "kind": "lights"},
    "fingerprint": "0123",
    "settings": {"groups": SCRIPT, "address": "10.1.2.3:6379", "space": {"epochs": [1, 60], "sizes": []}},
    "versions": {"ensemble-search": "9.8.7", "torch": "2.16.0"},
}


def render_report(directory, pool, ensemble):
    (directory / "run.json").write_text(json.dumps(RUN))
    write_report(directory, pool, ensemble)
    return (directory / "report.html").read_text(encoding="utf-8")


def extract_text(html):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", html)).split())


def extract_figures(page):
    links = re.findall(r'download="([\w-]+)\.svg" href="data:image/svg\+xml;base64,([^"]*)"', page)
    return {name: ElementTree.fromstring(b64decode(content)) for name, content in links}


def get_svg_texts(svg):
    return [element.text for element in svg.findall(".//{*}text")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Return a reported run with names that need escaping. The first three samples are mislabelled."""
    directory = tmp_path_factory.mktemp("run")
    pool = Population(member_count=4, class_count=5).draw_pool(150)
    pool.labels[:3] = 0, 1, 2
    pool.logits[:, :3] = 30 * np.eye(5)[[1, 0, 0]]
    candidates = [
        f"{colorization}-{backbone}-64px-0a1b2c3d-s0"
        for colorization in ("hsvpp", "luma")
        for backbone in ("dinov2", "resnet18")
    ]
    members = tuple(f"{name}-ridge" for name in candidates)
    pool = replace(pool, members=members, classes=CLASSES, samples=FILES + pool.samples[3:])
    times = {"format": 1, "completed_at": dict(zip(candidates, [4, 9, 20, 31], strict=True))}
    (directory / "times.json").write_text(json.dumps(times))
    png = io.BytesIO()
    Image.new("RGB", (8, 8)).save(png, "png")
    write_thumbnail_table(
        directory, [Thumbnail(role, FILES[0], "hsvpp", png.getvalue()) for role in ("suspect", "example")]
    )
    ensemble = build_ensemble(pool, Selection())
    return directory, pool, ensemble, render_report(directory, pool, ensemble)


def test_the_estimate_comes_first_and_other_scores_are_marked_as_biased(run):
    _, _, ensemble, page = run
    text = extract_text(page.partition("<body>")[2])
    estimate = ensemble.estimate
    assert re.findall(r"\d\.\d{3}", text)[:3] == [f"{value:.3f}" for value in estimate.model_dump().values()]
    assert (
        f"optimistically biased: on those samples the ensemble scores {ensemble.selection_score:.3f}" in text
    )
    assert all(f"{member.name} {member.weight:.3f}" in text for member in ensemble.members)
    for name in "ensemble-size", "search-time", "by-backbone", "confusion", "calibration", "deferral":
        caption = page.partition(f'<figure id="{name}"')[2].partition("</figure>")[0]
        assert "150 samples used for selection" in extract_text(caption)


def test_every_figure_saves_as_an_svg_file_with_real_text(run):
    _, _, ensemble, page = run
    figures = extract_figures(page)
    assert len(figures) == page.count("<svg") == 11
    for estimate in ensemble.baselines.values():
        assert f"{estimate.score:.3f} ({estimate.low:.3f} to {estimate.high:.3f})" in get_svg_texts(
            figures["baselines"]
        )
    luma = sum(member.weight for member in ensemble.members if member.name.startswith("luma"))
    labels = get_svg_texts(figures["by-colorization"])
    assert labels[labels.index("luma") + 1] == f"{luma:.0%} of the weight"
    ids = re.findall(r' id="([^"]*)"', page)
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'(?:href="|url\()#([\w-]+)', page)) <= set(ids)


def test_class_metrics_agree_with_scikit_learn(run):
    _, pool, ensemble, page = run
    predicted = fuse_logits(
        ensemble.members, pool.get_member_logits(member.name for member in ensemble.members)
    ).argmax(1)
    for name, *rates, support in zip(
        CLASSES, *precision_recall_fscore_support(pool.labels, predicted, average=None), strict=True
    ):
        assert " ".join([name, str(support), *(f"{rate:.3f}" for rate in rates)]) in extract_text(page)
    order = [CLASSES.index(name) for name in pool.sort_classes().classes]
    counts = confusion_matrix(pool.labels, predicted, labels=order)
    cells = [text for text in get_svg_texts(extract_figures(page)["confusion"]) if text.isdigit()]
    assert cells == list(map(str, counts[counts > 0]))


def test_names_are_escaped_in_the_page_the_figures_and_the_csv(run):
    directory, _, _, page = run
    assert "<script" not in page
    assert all(name in extract_text(page) for name in CLASSES + FILES)
    assert {"=1+1", "../x", "$x^2$", "有孔虫 "} <= set(get_svg_texts(extract_figures(page)["confusion"]))
    with (directory / "mistakes.csv").open(encoding="utf-8") as file:
        rows = {row["sample"]: (row["label"], row["prediction"]) for row in csv.DictReader(file)}
    assert rows[FILES[0]] == (SCRIPT, "'=1+1")
    assert rows["'=2+2.png"] == ("'=1+1", SCRIPT)
    assert rows["../y.png"] == ("../x", SCRIPT)


def test_the_methods_give_settings_and_versions_but_no_address(run):
    text = extract_text(run[3].partition('id="methods"')[2])
    for phrase in "8-bit stacks of 16 lights", "5 folds", "dinov2, resnet18", "torch 2.16.0", "epochs: 1, 60":
        assert phrase in text
    assert "10.1.2.3" not in run[3]


def test_the_same_run_gives_the_same_page_whatever_the_users_matplotlib_settings(run):
    directory, pool, ensemble, page = run
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        assert render_report(directory, pool, ensemble) == page
        assert matplotlib.rcParams["text.usetex"]


def test_report_with_one_perfect_member_an_empty_class_and_no_times_or_thumbnails(tmp_path):
    labels = np.arange(20) % 2
    pool = make_pool(20 * np.eye(3)[labels][None], labels, np.arange(20) // 10)
    page = render_report(tmp_path, pool, build_ensemble(pool, Selection()))
    assert set(extract_figures(page)) == {
        "baselines",
        "confusion",
        "roc",
        "precision-recall",
        "calibration",
        "deferral",
    }
    assert "c2 0 – – –" in extract_text(page)
    assert (tmp_path / "mistakes.csv").read_text() == "sample,label,prediction,confidence,label_probability\n"


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [("times.json", '{"format": 99}', "newer than this version"), ("pictures.parquet", "x", "is damaged")],
)
def test_a_newer_or_damaged_file_is_named(run, tmp_path, file, content, message):
    (tmp_path / file).write_text(content)
    with pytest.raises(InputError, match=f"{file}.*{message}"):
        render_report(tmp_path, *run[1:3])


def test_the_report_imports_neither_torch_nor_pyplot():
    check = "import sys, ensemble.report.page; assert not {'torch', 'matplotlib.pyplot'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_chromium_opens_it_with_no_error_and_no_request(run, tmp_path):
    """The content security policy logs any request or script to the console."""
    assert "default-src 'none'; img-src data:; style-src 'unsafe-inline'" in run[3]
    flags = [
        *["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"],
        *["--disable-background-networking", "--disable-component-update", "--enable-logging=stderr"],
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
        f"--user-data-dir={tmp_path}",
    ]
    command = ["chromium", *flags, "--dump-dom", (run[0] / "report.html").as_uri()]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    assert "CONSOLE" not in result.stderr
    assert result.stdout.count("<svg") == 11
    assert "<script" not in result.stdout
