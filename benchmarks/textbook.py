"""The baseline: Ray Tune, a DataLoader over colorized PNG files and torchvision transforms.

It trains the same networks on the same folds for the same steps as the project does, and also
stores the held-out logits and weights.

    python -m benchmarks.textbook DATA SETTINGS.toml OUT [--reuse-actors] [--gpus-per-trial F]
"""

import argparse
import importlib
import math
import os
import random
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.metrics import f1_score
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.transforms import v2

from search.config.settings import read_settings
from search.execution.ray.session import connect_ray
from tasks.backbones.pretrained import get_timm_name
from tasks.colorizations.builtin import colorize_dataset
from tasks.data.dataset import load_dataset
from tasks.data.folds import assign_folds
from tasks.discovery.scan import list_samples


class ImageDataset(Dataset):
    def __init__(self, paths, labels, augment):
        self.paths = paths
        self.labels = labels
        rotations = [v2.RandomChoice([v2.RandomRotation((angle, angle)) for angle in (0, 90, 180, 270)])]
        self.transform = v2.Compose(
            [
                *(rotations if augment else []),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
            ]
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index])), self.labels[index]


def train_trial(config, output_directory, labels, folds, recipe, worker_count):
    from ray import tune

    random.seed(config["seed"])
    torch.manual_seed(config["seed"])
    torch.backends.cudnn.benchmark = True
    device = "cuda" if torch.cuda.is_available() else "cpu"
    autocast = torch.autocast(device, torch.bfloat16, enabled=device == "cuda")
    paths = np.array(
        [output_directory / config["colorization"] / f"{index}.png" for index in range(len(labels))]
    )
    train_mask = folds != config["fold"]
    loader_options = {"batch_size": recipe.batch, "num_workers": worker_count, "pin_memory": device == "cuda"}
    # Fork was the default before Python 3.14. A new interpreter takes seconds to import torch.
    loader_options["multiprocessing_context"] = "fork"

    step_count = math.ceil(recipe.epochs * train_mask.sum() / recipe.batch)
    train_dataset = ImageDataset(paths[train_mask], labels[train_mask], augment=True)
    loader = DataLoader(
        train_dataset,
        sampler=RandomSampler(train_dataset, num_samples=step_count * recipe.batch),
        **loader_options,
    )
    model = timm.create_model(
        get_timm_name(config["backbone"]), pretrained=True, num_classes=labels.max() + 1
    )
    model.to(device)
    head_parameters = list(model.get_classifier().parameters())
    for parameter in head_parameters:
        torch.nn.init.zeros_(parameter)
    backbone_parameters = [
        parameter
        for parameter in model.parameters()
        if all(parameter is not head_parameter for head_parameter in head_parameters)
    ]
    optimizer = torch.optim.AdamW(
        [{"params": backbone_parameters}, {"params": head_parameters}], weight_decay=recipe.weight_decay
    )
    max_learning_rates = [recipe.rate, recipe.head_rate]
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        max_learning_rates,
        step_count,
        pct_start=0.2,
        anneal_strategy="linear",
        cycle_momentum=False,
    )
    for inputs, targets in loader:
        with autocast:
            outputs = model(inputs.to(device, non_blocking=True))
            loss = torch.nn.functional.cross_entropy(outputs, targets.to(device, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

    model.eval()
    with torch.no_grad(), autocast:
        validation_loader = DataLoader(
            ImageDataset(paths[~train_mask], labels[~train_mask], augment=False), **loader_options
        )
        logits = torch.cat(
            [model(inputs.to(device)).float().cpu() for inputs, _ in validation_loader]
        ).numpy()
    name = "-".join(map(str, config.values()))
    np.save(output_directory / f"{name}.npy", logits)
    torch.save(model.state_dict(), output_directory / f"{name}.pt")
    tune.report({"f1": f1_score(labels[~train_mask], logits.argmax(1), average="macro")})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "data", "settings", "out":
        parser.add_argument(name, type=Path)
    parser.add_argument("--reuse-actors", action="store_true")
    parser.add_argument("--gpus-per-trial", type=float, default=0)
    arguments = parser.parse_args()
    settings = read_settings(None, arguments.settings, {})
    output_directory = arguments.out.resolve()
    (recipe,) = settings.get_named_recipes(side=0).values()

    dataset = load_dataset(list_samples(arguments.data, settings.layout), [recipe.shape])
    labels = np.array([dataset.classes.index(label) for label in dataset.labels])
    folds = assign_folds(dataset, settings.folds, settings.seed)
    for colorization in settings.colorizations:
        (output_directory / colorization).mkdir(parents=True)
        for index, channels in enumerate(
            colorize_dataset(colorization, dataset.stacks[recipe.shape], dataset.encoding)
        ):
            Image.fromarray(channels.transpose(1, 2, 0)).save(
                output_directory / colorization / f"{index}.png"
            )

    gpu_fraction = arguments.gpus_per_trial
    cpu_count = (
        max(1, int(os.process_cpu_count() * gpu_fraction / torch.cuda.device_count())) if gpu_fraction else 1
    )
    with connect_ray(None, output_directory / "ray.log"):
        from ray import tune

        shared_parameters = {
            "output_directory": output_directory,
            "labels": labels,
            "folds": folds,
            "recipe": recipe,
            "worker_count": max(1, cpu_count - 1),
        }
        results = tune.Tuner(
            tune.with_resources(
                tune.with_parameters(train_trial, **shared_parameters),
                {"cpu": cpu_count, "gpu": gpu_fraction},
            ),
            param_space={
                "backbone": tune.grid_search(list(settings.backbones)),
                "colorization": tune.grid_search(list(settings.colorizations)),
                "seed": tune.grid_search(list(range(settings.seeds))),
                "fold": tune.grid_search(list(range(settings.folds))),
            },
            tune_config=tune.TuneConfig(reuse_actors=arguments.reuse_actors),
            run_config=tune.RunConfig(storage_path=str(output_directory / "tune"), verbose=0),
        ).fit()
        if results.errors:
            raise results.errors[0]
        print(np.mean([result.metrics["f1"] for result in results]))


if __name__ == "__main__":
    # Workers must import `train_trial` by name, because the torch modules that it uses cannot be pickled.
    importlib.import_module("benchmarks.textbook").main()
