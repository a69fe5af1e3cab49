from tasks.diagnostics.summary import summarize_data
from tasks.discovery.layout import Layout
from tests.tasks.image_files import write_noise_images


def test_sizes_are_formatted_with_decimal_units(tmp_path):
    text = summarize_data(write_noise_images(tmp_path, ["a/1.png", "b/2.png"]), Layout()).format_text()
    for expected in ["49.2 kB at 64 px", "16 bytes of logits", "22.4 MB of weights"]:
        assert expected in text
