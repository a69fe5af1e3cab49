from search.config.settings import Settings
from search.storage.backend import Store
from search.storage.run_data import reconcile_samples
from search.storage.run_directory import RunDirectory
from tasks.diagnostics.summary import summarize_data
from tasks.discovery.layout import Layout
from tests.tasks.formats.readers.test_dicom import write_dicom
from tests.tasks.image_files import load_data, make_noise, write_noise_images


def test_sizes_are_formatted_with_decimal_units(tmp_path):
    text = summarize_data(write_noise_images(tmp_path, ["a/1.png", "b/2.png"]), Layout()).format_text()
    for expected in ["49.2 kB at 64 px", "16 bytes of logits", "22.4 MB of weights"]:
        assert expected in text


def test_a_run_stores_the_sources_that_check_prints(tmp_path):
    data = tmp_path / "data"
    for index in range(26):
        path = data / ("train" if index < 24 else "test") / "ab"[index % 2] / f"{index}.dcm"
        path.parent.mkdir(parents=True, exist_ok=True)
        write_dicom(path, make_noise(index), PatientID=f"P{index // 2}")
    expected = {
        "files": "the directory",
        "labels": "the class directories",
        "groups": "the DICOM patient ids",
        "splits": "the paths: trained on train; tested on test",
    }
    lines = [" ".join(line.split()) for line in summarize_data(data, Layout()).format_text().splitlines()]
    assert lines[2:7] == [
        *(f"{part}: {text}" for part, text in expected.items()),
        "channels: the stored order",
    ]
    run_data = reconcile_samples(load_data(data), Settings(), 3, None, None)
    assert (
        RunDirectory(Store(tmp_path, tmp_path), run_data, Settings()).record.description.sources == expected
    )
