"""Measure and profile the training loop's images per second, with random weights and without Ray.

    python -m benchmarks.engine [--backbone resnet50] [--size 224] [--batch 30] [--steps 200]

On a GPU it also times optimizations that the trainer omits until they prove faster: compilation, float16,
and several trials as CUDA streams of one process.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import torch
from torch.profiler import profile

from tasks.models.network import Network
from tasks.recipe import Candidate, Recipe
from tasks.runtime.device import get_default_device, map_in_threads
from tasks.runtime.resources import get_core_count
from tasks.training.trainer import Trainer

CLASS_COUNT = 7
DEVICE = get_default_device()


class TrainingLoop:
    """A trainer on random images, with one batch per epoch."""

    def __init__(self, backbone, recipe, compiled=False):
        candidate = Candidate(colorization="rgb", backbone=backbone, recipe=recipe, seed=0)
        network = Network(candidate, 3, CLASS_COUNT, None)
        if compiled:
            network.trunk.compile()
        self.images = torch.randint(256, (recipe.batch, 3, recipe.size, recipe.size)).byte().to(DEVICE)
        self.trainer = Trainer(network, self.images, DEVICE)
        self.indices = torch.arange(recipe.batch)
        self.image_count = recipe.epochs * recipe.batch

    def __call__(self):
        targets = torch.eye(CLASS_COUNT)[self.indices % CLASS_COUNT]
        self.trainer.fit(self.images, targets, self.indices, torch.ones(len(self.indices)), 0)
        if DEVICE.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return self.image_count


def report_throughput(name, function):
    function()
    start_time = time.monotonic()
    print(f"{name:<32}{function() / (time.monotonic() - start_time):8,.0f} images/s", flush=True)


def run_in_new_stream(loop):
    with torch.cuda.stream(torch.cuda.Stream()):
        return loop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="resnet50")
    for name, default in ("size", 224), ("batch", 30), ("steps", 200):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    recipe = Recipe(size=arguments.size, batch=arguments.batch, epochs=arguments.steps)
    torch.backends.cudnn.benchmark = True
    torch.set_num_threads(1)
    loop = TrainingLoop(arguments.backbone, recipe)
    report_throughput("one trial", loop)
    if DEVICE.type == "cuda":
        print(f"Eager fallback: {loop.trainer.eager_reason}")
        loops = [loop, *(TrainingLoop(arguments.backbone, recipe) for _ in range(3))]
        with ThreadPoolExecutor(len(loops)) as executor:
            for stream_count in 2, 4:
                report_throughput(
                    f"{stream_count} streams",
                    lambda stream_count=stream_count: sum(
                        executor.map(run_in_new_stream, loops[:stream_count])
                    ),
                )
        # An upper bound, since real float16 training also needs loss scaling.
        with patch(
            "tasks.training.trainer.use_mixed_precision",
            lambda _: torch.autocast("cuda", cache_enabled=False),
        ):
            report_throughput("float16", TrainingLoop(arguments.backbone, recipe))
        loop.trainer.run_step = loop.trainer._step
        report_throughput("without the CUDA graph", loop)
    else:
        loops = [TrainingLoop(arguments.backbone, recipe) for _ in range(get_core_count())]
        report_throughput("one trial per core", lambda: sum(map_in_threads(TrainingLoop.__call__, loops)))
        torch.set_num_threads(get_core_count())
        report_throughput("one trial on all cores", loop)
        torch.set_num_threads(1)

    loop.trainer.network.recipe = recipe.model_copy(update={"epochs": 20})
    with profile() as profiler:
        loop()
    time_attribute = "self_device_time_total" if DEVICE.type == "cuda" else "self_cpu_time_total"
    times = {
        event.key: getattr(event, time_attribute)
        for event in profiler.key_averages()
        if "aten::" in event.key
    }
    for key in sorted(times, key=times.get, reverse=True)[:8]:
        print(f"{times[key] / sum(times.values()):6.0%}  {key}")

    if DEVICE.type == "cuda":
        start_time = time.monotonic()
        compiled = TrainingLoop(arguments.backbone, recipe, compiled=True)
        report_throughput(f"compiled, in {time.monotonic() - start_time:.0f} s", compiled)


if __name__ == "__main__":
    main()
