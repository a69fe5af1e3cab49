"""The strategy of a fixed list of trials, and the grid of colorization × backbone × recipe × seed."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import product

from search.config.settings import Settings
from search.jobs import Outcome, Proposal
from search.storage.backbone_store import BackboneStore
from search.strategies.budget import Capacity
from search.strategies.reproduction import list_reproduced_candidates
from tasks.colorizations.builtin import DEFAULT_COLORIZATIONS, check_colorization
from tasks.data.dataset import Dataset
from tasks.heads import check_heads
from tasks.recipe import Candidate

DEFAULT_FOLD_COUNT = 4


class FixedStrategy:
    def __init__(self, proposals: Iterable[Proposal]) -> None:
        self._proposals = iter(proposals)

    def ask(self, capacity: Capacity) -> Proposal | None:
        return next(self._proposals, None)

    def tell(self, outcome: Outcome) -> None:
        """Do nothing: no proposal depends on an outcome."""


def list_grid_candidates(
    settings: Settings, dataset: Dataset, backbone_store: BackboneStore, stored: Collection[Candidate] = ()
) -> list[Candidate]:
    """Return the grid, or raise `InputError` for settings that cannot work. The run already has `stored`."""
    encoding = dataset.encoding
    if settings.reproduce:
        return list_reproduced_candidates(settings.reproduce, settings, dataset, backbone_store)
    colorizations = settings.colorizations or (DEFAULT_COLORIZATIONS[encoding.kind],)
    backbones = settings.backbones or ("resnet18",)
    for name in colorizations:
        check_colorization(name, encoding.channels)
    for member_counts in settings.ensembles.values():
        for name in member_counts:
            check_colorization(name, 3 if name == "rgb" else encoding.channels)
    recipes = dict.fromkeys(settings.get_named_recipes(dataset.median_side).values())
    check_heads(head for recipe in recipes for head in recipe.heads)
    backbone_store.load_weights(backbones, settings.weights)
    seeds = range(settings.seed, settings.seed + settings.seeds)
    candidates = []
    # The backbone and the recipe vary slowest, so that a worker can reuse its trainer.
    for backbone, recipe, colorization, seed in product(backbones, recipes, colorizations, seeds):
        candidate = backbone_store.create_candidate(colorization, backbone, recipe, seed)
        without_code = candidate.model_copy(update={"code": ""})  # As format 2 stored a plug-in's trials.
        candidates.append(without_code if without_code in stored else candidate)
    return candidates


def estimate_weight_bytes(
    proposals: Collection[Proposal], backbone_store: BackboneStore, channel_count: int
) -> int:
    """Return the size of the weights of `proposals`. Building each network also validates its recipe."""
    examples = {(candidate.backbone, candidate.recipe): candidate for candidate, _ in proposals}
    trial_counts = Counter(
        (candidate.backbone, candidate.recipe) for candidate, folds in proposals for _ in folds
    )
    total_bytes = 0
    for architecture, candidate in examples.items():
        network = backbone_store.build_network(candidate, channel_count)
        half_precision_bytes = 2 * sum(parameter.numel() for parameter in network.parameters())
        total_bytes += half_precision_bytes * (1 if candidate.recipe.frozen else trial_counts[architecture])
    return total_bytes
