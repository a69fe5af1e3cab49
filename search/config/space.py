"""The table [space] of the settings: the search space of a budgeted search."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from tasks.recipe import MAX_SIZE


def _split_names(value: object) -> object:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


type Names = Annotated[
    tuple[str, ...], BeforeValidator(_split_names), AfterValidator(lambda names: tuple(dict.fromkeys(names)))
]
type Choices[T] = Annotated[tuple[T, ...], Field(min_length=1)]
type Range[T] = Annotated[tuple[T, T], AfterValidator(lambda bounds: tuple(sorted(bounds)))]


class Space(BaseModel, frozen=True, extra="forbid"):
    """The search space. An empty list gets defaults for the data and hardware. Order is priority."""

    colorizations: Names = ()
    backbones: Names = ()
    sizes: tuple[Annotated[int, Field(ge=16, le=MAX_SIZE)], ...] = ()
    drop_stages: Choices[NonNegativeInt] = (0, 1, 2)
    epochs: Range[PositiveInt] = (1, 60)
    rate_factor: Range[PositiveFloat] = (0.3, 3.0)
    turns: tuple[Literal[1, 2, 4], ...] = ()
    mirror: tuple[bool, ...] = ()
    wobble: tuple[Annotated[float, Field(ge=0, le=180)], ...] = ()
    shift: Choices[Annotated[float, Field(ge=0, le=0.5)]] = (0.0, 0.06)
