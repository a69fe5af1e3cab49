"""Synthetic chambered shells under a ring of lights, for the demo and for benchmarks like the paper's."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray

LIGHT_COUNT = 16
CHAMBER_COUNT = 9


class Species(NamedTuple):
    chambers_per_whorl: float  # Chambers in one turn of the coil.
    growth_ratio: float  # The ratio of one chamber's radius to that of the one before.
    pore_depth: float  # The depth of the pores.
    coiling: int  # 1 or -1; 0 for either.


# The last two differ only in coiling direction. The others overlap, so no classifier is perfect.
SPECIES = {
    "globose": Species(3.4, 1.32, 0.2, 0),
    "globose_pitted": Species(3.4, 1.32, 0.9, 0),
    "lobed": Species(4.3, 1.26, 0.2, 0),
    "lobed_pitted": Species(4.3, 1.26, 0.9, 0),
    "rosette": Species(5.2, 1.13, 0.5, 0),
    "spiral_left": Species(7.5, 1.2, 0.5, -1),
    "spiral_right": Species(7.5, 1.2, 0.5, 1),
}


def render_shell(species: Species, size: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Return one shell, with shape (LIGHT_COUNT, size, size). The first light has a random position."""
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j].astype(np.float32)
    chamber_indices = np.arange(CHAMBER_COUNT)
    angle_step = (
        2
        * np.pi
        / (species.chambers_per_whorl * rng.lognormal(0, 0.06))
        * (species.coiling or rng.choice([-1, 1]))
    )
    radii = (species.growth_ratio + rng.normal(0, 0.02)) ** -chamber_indices * rng.lognormal(
        0, 0.04, CHAMBER_COUNT
    )
    centers = (
        radii
        * np.exp(1j * (rng.uniform(0, 2 * np.pi) + angle_step * chamber_indices))
        * 0.7
        / np.sin(abs(angle_step) / 2)
    )
    centers -= np.average(centers, weights=radii**2)
    scale = rng.uniform(0.75, 0.95) / (abs(centers) + radii).max()

    height = np.zeros_like(x)
    for center, radius in zip((centers * scale).tolist(), (radii * scale).tolist(), strict=True):
        dome = radius**2 - (x - center.real) ** 2 - (y - center.imag) ** 2
        height = np.maximum(height, np.sqrt(dome.clip(0)))
    shell_mask = height > 0
    # Six crossing waves make an irregular lattice of pits.
    waves = zip(rng.uniform(0, np.pi, 6).tolist(), rng.uniform(0, 2 * np.pi, 6).tolist(), strict=True)
    lattice = np.sum(
        [np.cos(32 * (x * np.cos(angle) + y * np.sin(angle)) + phase) for angle, phase in waves], 0
    )
    height -= shell_mask * 0.01 * abs(species.pore_depth + rng.normal(0, 0.18)) * lattice.clip(0)

    gradient_y, gradient_x = np.gradient(height, 2 / size)
    normals = np.stack([-gradient_x, -gradient_y, np.ones_like(x)]) / np.sqrt(
        1 + gradient_x**2 + gradient_y**2
    )
    angles = 2 * np.pi * (np.arange(LIGHT_COUNT) + rng.integers(LIGHT_COUNT)) / LIGHT_COUNT
    lights = np.stack([np.cos(angles), np.sin(angles), np.ones(LIGHT_COUNT)], 1) / np.sqrt(2)
    shading = np.einsum("lk,khw->lhw", lights.astype(np.float32), normals).clip(0)
    frames = (
        12 + shell_mask * rng.uniform(130, 230) * shading + 7 * rng.standard_normal(shading.shape, np.float32)
    )
    pixels: NDArray[np.uint8] = frames.clip(0, 255).round().astype(np.uint8)
    return pixels


def render_shells(output_directory: Path, count: int, size: int, seed: int = 0) -> Path:
    """Write `count` shells as CLASS/SAMPLE/FRAME.png, unless `output_directory` already exists."""
    if output_directory.exists():
        return output_directory
    temporary_directory = output_directory.with_name(f".{output_directory.name}.partial")
    shutil.rmtree(temporary_directory, ignore_errors=True)

    def write_shell(index: int) -> None:
        name, species = list(SPECIES.items())[index % len(SPECIES)]
        sample_directory = temporary_directory / name / f"shell_{index:05}"
        sample_directory.mkdir(parents=True)
        for light, frame in enumerate(render_shell(species, size, np.random.default_rng([seed, index])), 1):
            (sample_directory / f"light_{light}.png").write_bytes(imagecodecs.png_encode(frame, level=1))

    with ThreadPoolExecutor() as executor:
        list(executor.map(write_shell, range(count)))
    return temporary_directory.rename(output_directory)
