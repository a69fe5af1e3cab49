"""New data is read as the training data was, whatever the order of its columns or the mode of its images."""

import numpy as np
from PIL import Image

import ensemble
from tests.tasks.discovery.test_frames import write_channel_table
from tests.tasks.image_files import write_noise_images


def test_swapped_channel_columns_give_the_same_probabilities(write_run, tmp_path):
    write_noise_images(tmp_path, [f"{label}/f_{name}.png" for label in "abcd" for name in ("DNA", "Actin")])
    table = write_channel_table(tmp_path, ["DNA", "Actin"], "abcd")
    run = write_run(tmp_path / "run", table, [{"colorization": "channels", "epochs": 1}])
    classifier = ensemble.load(run, gpu=False)
    expected = classifier.predict_proba(table)
    np.testing.assert_array_equal(
        classifier.predict_proba(write_channel_table(tmp_path, ["Actin", "DNA"], "abcd")), expected
    )
    assert classifier.record.description.path_column == "FileName_DNA,FileName_Actin"
    # A directory lists Actin before DNA.
    np.testing.assert_array_equal(classifier.predict_proba([tmp_path / name for name in "abcd"]), expected)


def test_pillow_images_give_the_probabilities_of_their_paths(image_run, image_directories, tmp_path):
    classifier = ensemble.load(image_run, gpu=False)
    paths = [tmp_path / f"{mode}.png" for mode in ("P", "RGBA")]
    for path in paths:
        Image.open(next(image_directories[1].glob("*/*.png"))).convert(path.stem).save(path)
    expected = classifier.predict_proba(paths)
    np.testing.assert_array_equal(classifier.predict_proba(list(map(Image.open, paths))), expected)
    np.testing.assert_allclose(classifier.predict_proba(Image.open(paths[0])), expected[:1], atol=1e-5)
