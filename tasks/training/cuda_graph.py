"""Capturing a training step as a CUDA graph, and checking a replay against the eager step."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

type Step = Callable[[], None]

_WARM_UP_STEPS = 3
# Atomic additions make two eager steps differ by about 1% in bfloat16. A wrong graph differs by about 100%.
_RELATIVE_TOLERANCE = 0.1


def capture_step(step: Step, generator: torch.Generator) -> Step:
    """Return the replay of `step`. The graph has its own capture stream and memory pool."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    if torch.__version__ < "2.16":  # Later versions register each generator that the capture uses.
        graph.register_generator_state(generator)
    try:
        with torch.cuda.stream(stream):
            # cuDNN selects its kernels and the optimizer allocates its state during these steps.
            for _ in range(_WARM_UP_STEPS):
                step()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                step()
    finally:
        torch.cuda.current_stream().wait_stream(stream)
    return graph.replay


@torch.no_grad()
def _subtract(tensors: Sequence[Tensor], references: Sequence[Tensor]) -> Tensor:
    pairs = zip(tensors, references, strict=True)
    return torch.cat([(tensor - reference).flatten().float() for tensor, reference in pairs])


def check_replay(
    replay: Step, step: Step, state: Mapping[str, Sequence[Tensor]], generator: torch.Generator
) -> None:
    """Raise `RuntimeError` unless `replay` and `step` change each group of tensors in `state` equally."""
    initial_state = {name: [tensor.detach().clone() for tensor in group] for name, group in state.items()}

    def compute_updates(function: Step) -> dict[str, Tensor]:
        for name, group in state.items():
            for tensor, initial_value in zip(group, initial_state[name], strict=True):
                tensor.detach().copy_(initial_value)
        generator.manual_seed(0)
        function()
        return {name: _subtract(group, initial_state[name]) for name, group in state.items() if group}

    actual_updates = compute_updates(replay)
    for name, expected in compute_updates(step).items():
        error = (actual_updates[name] - expected).norm() / expected.norm().clamp(min=1e-12)
        if not error <= _RELATIVE_TOLERANCE:
            raise RuntimeError(
                f"the replay's update of the {name} differs from the eager step's by {error:.0%}"
            )
