"""The scripts that a user would write instead of a search. Each writes OUT/test.csv.

    python -m benchmarks.suite_baselines probe|resnet|statistics TRAIN TEST OUT [--bands R G B]

`probe` is frozen DINOv2-S at 224 px with standardized, balanced logistic regression (alpha = 10).
`resnet` fine-tunes ResNet-18 at 128 px for five epochs, with flips and a one-cycle schedule.
`statistics` is extra trees on the quantiles, deviations and normalized differences of all bands, in the frame
and in two central crops.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import tifffile
import timm
import torch
from PIL import Image
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torchvision.transforms.v2.functional import normalize

BATCH_SIZE = 32
RESNET_EPOCHS = 5
CROP_FRACTIONS = 1, 1 / 2, 1 / 8
QUANTILES = 0.05, 0.25, 0.5, 0.75, 0.95


def read_bands(path, bands=slice(None)):
    values = tifffile.imread(path)
    return np.moveaxis(values, np.argmin(values.shape), -1)[..., bands]


def load_images(paths, size, bands, white_level):
    """Return uint8 images (samples, 3, size, size)."""

    def load_image(path):
        if not bands:
            return Image.open(path).convert("RGB")
        return Image.fromarray((read_bands(path, bands) * (255 / white_level)).clip(0, 255).astype(np.uint8))

    images = np.stack([load_image(path).resize((size, size), Image.Resampling.BICUBIC) for path in paths])
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def apply_model(model, images):
    return model(normalize(images / 255, timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD))


@torch.inference_mode()
def compute_outputs(model, images):
    return torch.cat([apply_model(model.eval(), batch) for batch in images.split(BATCH_SIZE)]).numpy()


def predict_with_probe(train_images, labels, test_images):
    model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224)
    head = make_pipeline(
        StandardScaler(), LogisticRegression(C=1 / 10, class_weight="balanced", max_iter=1000)
    )
    return head.fit(compute_outputs(model, train_images), labels).predict(compute_outputs(model, test_images))


def predict_with_resnet(train_images, labels, test_images):
    torch.manual_seed(0)
    targets = torch.from_numpy(labels)
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=int(labels.max()) + 1)
    optimizer = torch.optim.AdamW(model.parameters())
    batch_count = len(labels) // BATCH_SIZE
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, RESNET_EPOCHS * batch_count)
    class_weights = 1 / targets.bincount()
    for _ in range(RESNET_EPOCHS):
        for rows in torch.randperm(len(labels)).split(BATCH_SIZE)[:batch_count]:
            is_flipped = torch.rand(len(rows), 1, 1, 1) < 0.5
            images = torch.where(is_flipped, train_images[rows].flip(3), train_images[rows])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(
                apply_model(model, images), targets[rows], class_weights
            ).backward()
            optimizer.step()
            schedule.step()
    return compute_outputs(model, test_images).argmax(1)


def compute_statistics(path):
    is_stack = path.suffix.lower() in (".tif", ".tiff")
    image = np.asarray(read_bands(path) if is_stack else Image.open(path).convert("RGB"), np.float32)
    height, width, band_count = image.shape
    first, second = np.triu_indices(band_count, 1)
    statistics = []
    for fraction in CROP_FRACTIONS:
        top, left = (int(side * (1 - fraction) / 2) for side in (height, width))
        pixels = image[top : height - top, left : width - left].reshape(-1, band_count)
        mean = pixels.mean(0)
        differences = (mean[first] - mean[second]) / (abs(mean[first]) + abs(mean[second]) + 1e-9)
        statistics += [*np.quantile(pixels, QUANTILES, axis=0), pixels.std(0), differences]
    return np.concatenate(statistics)


def predict_with_trees(train_statistics, labels, test_statistics):
    model = ExtraTreesClassifier(500, class_weight="balanced", n_jobs=-1, random_state=0)
    return model.fit(train_statistics, labels).predict(test_statistics)


BASELINES = {
    "probe": (predict_with_probe, 224),
    "resnet": (predict_with_resnet, 128),
    "statistics": (predict_with_trees, None),
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("baseline", choices=BASELINES)
    for name in "train", "test", "out":
        parser.add_argument(name, type=Path)
    parser.add_argument("--bands", type=int, nargs=3, help="The indices of red, green and blue in a TIFF.")
    arguments = parser.parse_args()
    predict, size = BASELINES[arguments.baseline]
    train_paths = sorted(arguments.train.glob("*/*"))
    test_paths = sorted(arguments.test.glob("*/*"))
    bands = arguments.bands
    white_level = bands and np.quantile([read_bands(path, bands) for path in train_paths], 0.995)
    classes, labels = np.unique([path.parent.name for path in train_paths], return_inverse=True)
    train_inputs, test_inputs = (
        load_images(paths, size, bands, white_level) if size else list(map(compute_statistics, paths))
        for paths in (train_paths, test_paths)
    )
    predictions = classes[predict(train_inputs, labels, test_inputs)]
    ids = [path.relative_to(arguments.test).as_posix() for path in test_paths]
    arguments.out.mkdir(parents=True, exist_ok=True)
    with (arguments.out / "test.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("sample", "prediction"), *zip(ids, predictions, strict=True)])


if __name__ == "__main__":
    main()
