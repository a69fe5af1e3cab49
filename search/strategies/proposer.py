"""Proposing the next candidate of a budgeted search: portfolio entries first, then sampled points."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product

from search.config.settings import ANY_BACKBONE, Settings
from search.config.space import Space
from search.storage.backbone_store import BackboneStore
from search.storage.history import Attempt
from search.strategies.cost_model import CostModel
from search.strategies.default_space import list_frozen_colorizations, resolve_search_space
from search.strategies.frozen_candidates import add_adapters, list_frozen_candidates
from search.strategies.portfolio import (
    BATCH_SIZE,
    PORTFOLIO,
    FrozenEntry,
    list_frozen_entries,
    project_to_space,
)
from search.strategies.sampler import Parameters, ParameterSampler
from tasks.backbones.pretrained import has_stages
from tasks.colorizations.builtin import check_colorization
from tasks.data.dataset import Dataset
from tasks.heads import check_heads
from tasks.recipe import Candidate, Recipe

# Whether a candidate needs at most this fraction of the remaining time.
type BudgetCheck = Callable[[Candidate, float], bool]

MIN_STEP_COUNT = 60  # Fewer steps barely change a network.
MIN_RESOLUTION_GAIN = 1.3  # When a budget is extended, a frozen entry is repeated for this gain.
SAMPLED_TIME_FRACTIONS = 0.5, 1.0  # The second applies if no point fits the first.
MAX_SAMPLES_PER_FRACTION = 12
# Over this few candidates, adaptive search is no better than random search.
# Random candidates continue afterwards, because the estimate uses no adaptive member.
RANDOM_START_COUNT = 16
RANDOM_INTERVAL = 3


class CandidateProposer:
    """Reads the strategy's attempts and returns new ones. Default backbones are loaded on first use."""

    def __init__(
        self,
        settings: Settings,
        dataset: Dataset,
        backbone_store: BackboneStore,
        cost_model: CostModel,
        attempts: Sequence[Attempt],
    ) -> None:
        self._settings = settings
        self._backbone_store = backbone_store
        self._cost_model = cost_model
        self._attempts = attempts
        self._dataset = dataset
        fold_count = cost_model.fold_count
        self._train_sample_count = max(1, len(dataset.ids) * (fold_count - 1) // fold_count)
        self._space = resolve_search_space(settings, dataset)
        self._frozen_entries = list_frozen_entries(self._space, dataset, settings)
        self._frozen_colorizations = list_frozen_colorizations(settings, dataset)
        for name in self._space.colorizations:
            check_colorization(name, dataset.encoding.channels)
        check_heads(settings.recipe.get("heads", ()))
        self._check_named_backbones()

    @cached_property
    def sampler(self) -> ParameterSampler:
        sampler = ParameterSampler(self._available_space, self._get_next_seed())
        for attempt in self._attempts:
            if attempt.value is not None:
                sampler.tell(attempt.parameters, attempt.value)
        return sampler

    def propose_frozen_attempt(
        self, is_within_budget: BudgetCheck, min_time_fraction: float = 0
    ) -> Attempt | None:
        """Return the next frozen portfolio entry that fits, at the largest resolution that does."""
        tried_sizes = {
            attempt.portfolio_id: attempt.candidate.recipe.input_size for attempt in self._attempts
        }
        for entry in self._frozen_entries:
            min_size = MIN_RESOLUTION_GAIN * tried_sizes.get(entry.id, 0)
            for candidate in self._list_frozen_candidates(entry) if min_size <= entry.sizes[-1] else []:
                if candidate.recipe.input_size < min_size:
                    break
                has_priority = candidate.recipe.input_size <= entry.priority_size
                time_fraction = 1 if has_priority else max(entry.max_time_fraction, min_time_fraction)
                if is_within_budget(candidate, time_fraction):
                    if not self._backbone_store.load_optional_weights(entry.backbone):
                        break
                    self._cost_model.refine_estimate(candidate)
                    if is_within_budget(candidate, time_fraction):
                        return self._create_attempt(candidate, {}, entry.id)
        return None

    def propose_cheapest_attempt(self) -> Attempt:
        """Return the frozen attempt with the lowest estimated duration."""
        attempts = [
            self._create_attempt(candidate, {}, entry.id)
            for entry in self._frozen_entries
            for candidate in self._list_frozen_candidates(entry)[-1:]
            if self._backbone_store.load_optional_weights(entry.backbone)
        ]
        if not attempts:  # No download has succeeded, so this raises the error of one.
            self._backbone_store.load_weights(self._space.backbones[:1], {})
        return min(attempts, key=lambda attempt: attempt.trial_seconds)

    def propose_tuned_attempt(self, is_within_budget: BudgetCheck) -> Attempt | None:
        """Return the next tuned portfolio entry or sampled point, or None if none would finish in time."""
        tried_ids = {attempt.portfolio_id for attempt in self._attempts}
        for entry in PORTFOLIO.tuned:
            if entry.id in tried_ids:
                continue
            parameters = project_to_space(entry, self._available_space, self._train_sample_count)
            if parameters and (
                attempt := self._scale_to_budget(parameters, entry.max_time_fraction, is_within_budget)
            ):
                return attempt.model_copy(update={"portfolio_id": entry.id})
        is_adaptive = self.is_adaptive(len(self._attempts))
        for fraction, _ in product(SAMPLED_TIME_FRACTIONS, range(MAX_SAMPLES_PER_FRACTION)):
            if attempt := self._scale_to_budget(
                self.sampler.ask(is_adaptive=is_adaptive), fraction, is_within_budget
            ):
                return attempt.model_copy(
                    update={"is_adaptive": True, "state": "screening"} if is_adaptive else {}
                )
        return None

    def can_train(self, candidate: Candidate) -> bool:
        """A candidate of an earlier command may need weights that this command lacks."""
        store = self._backbone_store
        has_same_weights = candidate.weights == store.weights_digests.get(candidate.backbone, "")
        return has_same_weights and store.load_optional_weights(candidate.backbone)

    def is_adaptive(self, attempt_count: int) -> bool:
        return attempt_count >= RANDOM_START_COUNT and attempt_count % RANDOM_INTERVAL != 0

    @cached_property
    def _available_space(self) -> Space:
        backbones = tuple(filter(self._backbone_store.load_optional_weights, self._space.backbones))
        return self._space.model_copy(update={"backbones": backbones})

    def _check_named_backbones(self) -> None:
        """Load and build what the user named, so that a mistake stops the command before any training."""
        settings = self._settings
        space = self._space
        needs_all = settings.space.backbones or "drop_stages" in settings.space.model_fields_set
        if needs_all or not settings.weights.keys() <= {*space.backbones} - {ANY_BACKBONE}:
            backbones = space.backbones
        else:
            backbones = tuple(settings.weights)
        self._backbone_store.load_weights(backbones, settings.weights)
        for backbone in backbones:
            self._cost_model.get_default_rate(
                backbone, _limit_dropped_stages(backbone, max(space.drop_stages))
            )

    def _get_next_seed(self) -> int:
        return self._settings.seed + len(self._attempts)

    def _list_frozen_candidates(self, entry: FrozenEntry) -> list[Candidate]:
        store = self._backbone_store
        if entry.is_supplement and not self._attempts:
            return []
        if not (self._cost_model.guess_probe(entry.backbone) or store.load_optional_weights(entry.backbone)):
            return []
        candidates = list_frozen_candidates(
            entry,
            entry.get_colorization(self._frozen_colorizations),
            self._get_next_seed(),
            self._dataset,
            self._settings,
            store,
        )
        if not entry.adapter_step_count:
            return candidates
        return [
            add_adapters(candidate, entry.adapter_step_count, self._space, self._train_sample_count)
            for candidate in candidates
        ]

    def _create_attempt(
        self, candidate: Candidate, parameters: Parameters, portfolio_id: str | None
    ) -> Attempt:
        return Attempt(
            candidate=candidate,
            parameters=parameters,
            portfolio_id=portfolio_id,
            is_adaptive=False,
            state="accepted",
            trial_seconds=self._cost_model.estimate_candidate_seconds(candidate)
            / self._cost_model.fold_count,
        )

    def _create_tuned_candidate(self, parameters: Parameters, test_poses: bool) -> Candidate:
        backbone = parameters["backbone"]
        drop_stages = _limit_dropped_stages(backbone, parameters["drop_stages"])
        rate = self._cost_model.get_default_rate(backbone, drop_stages) * parameters["rate_factor"]
        fields = {name: value for name, value in parameters.items() if name in Recipe.model_fields}
        fields |= {"drop_stages": drop_stages, "rate": rate, "batch": BATCH_SIZE, "test_poses": test_poses}
        recipe = Recipe(**fields | self._settings.recipe)
        return self._backbone_store.create_candidate(
            parameters["colorization"], backbone, recipe, self._get_next_seed()
        )

    def _scale_to_budget(
        self, parameters: Parameters, time_fraction: float, is_within_budget: BudgetCheck
    ) -> Attempt | None:
        """Reduce the epochs until the candidate fits and, if that fails, drop test-time augmentation too."""
        lowest, highest = self._space.epochs
        min_epochs = min(
            max(lowest, math.ceil(MIN_STEP_COUNT * BATCH_SIZE / self._train_sample_count)), highest
        )
        max_epochs = max(parameters["epochs"], min_epochs)
        for test_poses, epochs in product((True, False), range(max_epochs, min_epochs - 1, -1)):
            scaled = parameters | {"epochs": epochs}
            candidate = self._create_tuned_candidate(scaled, test_poses)
            if is_within_budget(candidate, time_fraction):
                return self._create_attempt(candidate, scaled, None)
        return None


def _limit_dropped_stages(backbone: str, stage_count: int) -> int:
    return stage_count if has_stages(backbone) else 0
