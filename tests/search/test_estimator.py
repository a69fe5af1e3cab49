import gc
import pickle

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from sklearn.exceptions import NotFittedError
from sklearn.metrics import ConfusionMatrixDisplay, f1_score
from sklearn.model_selection import cross_val_score

import ensemble
from search import EnsembleSearchClassifier, InputError

pytestmark = pytest.mark.usefixtures("without_ray")

RECIPE = {"size": 16, "drop_stages": 3, "turns": 1, "frozen": True, "heads": ["ridge"]}


def create_estimator(**options):
    return EnsembleSearchClassifier(
        backbones=["resnet18"], settings={"folds": 2, "recipe": RECIPE}, **options
    )


@pytest.fixture(scope="module")
def samples(stripes):
    paths = sorted(stripes.glob("*/*"))
    # As text, 10 would sort before 9.
    return paths, np.array([10 if path.parent.name == "blue" else 9 for path in paths])


def test_cross_validation_works_on_arrays(samples):
    paths, labels = samples
    images = np.array([Image.open(path) for path in paths])
    assert cross_val_score(create_estimator(), images, labels, cv=2, error_score="raise").mean() > 0.7


def test_an_estimator_on_paths_keeps_the_labels_type_and_survives_pickling(samples, tmp_path):
    paths, labels = samples
    estimator = create_estimator(output_directory=tmp_path).fit(paths[::2], labels[::2])
    assert estimator.classes_.tolist() == [9, 10]
    assert (estimator.run_directory_ / "report.html").exists()
    predicted = estimator.predict(paths[1::2])
    assert predicted.dtype == labels.dtype
    assert estimator.score(paths[1::2], labels[1::2]) == np.mean(predicted == labels[1::2]) > 0.7
    display = ConfusionMatrixDisplay.from_estimator(
        estimator, paths[1::2], labels[1::2], ax=Figure().add_subplot()
    )
    assert display.confusion_matrix.trace() == np.sum(predicted == labels[1::2])

    classifier = ensemble.load(estimator.run_directory_)
    names = classifier.classes_[(labels[1::2] == 10).astype(int)]
    assert classifier.score(paths[1::2], names) == pytest.approx(
        f1_score(labels[1::2], predicted, average="macro")
    )
    with pytest.raises(InputError, match="does not exist"):
        estimator.predict([tmp_path / "absent.png"])

    expected = estimator.predict_proba([paths[1], paths[-1]])
    content = pickle.dumps(estimator)
    del estimator
    gc.collect()
    images = [np.asarray(Image.open(path)) for path in (paths[1], paths[-1])]
    np.testing.assert_allclose(pickle.loads(content).predict_proba(images), expected, atol=1e-6)


def test_text_labels_keep_their_names_and_no_deleted_path_is_printed(samples, caplog):
    paths, _ = samples
    labels = np.array([["1", "10"][index % 2] if index < 24 else "2" for index in range(len(paths))])
    estimator = create_estimator()
    estimator.settings["unscored"] = [10]
    with caplog.at_level("INFO", "ensemble_search"):
        estimator.fit([Image.open(path) for path in paths], labels)
    assert "3 classes: 1 12, 2 24, 10 12" in caplog.text
    assert "fit-" not in caplog.text
    assert estimator._load_classifier().ensemble.unscored == ("10",)
    assert estimator.classes_.tolist() == ["1", "10", "2"]
    assert np.mean((estimator.predict(paths) == "2") == (labels == "2")) > 0.8


def test_predicting_before_fitting_raises_the_usual_error():
    with pytest.raises(NotFittedError):
        create_estimator().predict([np.zeros((16, 16))])
