import numpy as np
from PIL import Image

from tasks.data.synthetic import SPECIES, render_shells


def test_each_single_image_is_written_at_full_size_without_rescaling(command, tmp_path):
    frames = np.random.default_rng(0).integers(40, 90, (16, 30, 50), np.uint8)
    (tmp_path / "stack").mkdir()
    for frame_number, frame in enumerate(frames, 1):
        Image.fromarray(frame).save(tmp_path / "stack" / f"light_{frame_number}.png")
    assert command("tasks.colorize", tmp_path / "stack", "--out", tmp_path / "out").returncode == 0
    names = {path.stem for path in (tmp_path / "out").iterdir()}
    assert names == {
        "percentile",
        "gaussian",
        "luma",
        "means",
        "hsvpp",
        "hsvpp_shuffled",
        "normals",
        "spectral_cosines",
    }
    image = np.array(Image.open(tmp_path / "out/percentile.png"))
    assert (image == np.sort(frames, 0)[[1, 7, 14]].transpose(1, 2, 0)).all()


def test_a_colorization_with_several_views_is_rejected(command, tmp_path):
    shell = next(render_shells(tmp_path / "shells", len(SPECIES), 16).glob("*/*"))
    result = command("tasks.colorize", shell, "--out", tmp_path / "out", "--colorizations", "grayset")
    assert result.returncode == 2
    assert "'grayset' does not produce a single image" in result.stderr
