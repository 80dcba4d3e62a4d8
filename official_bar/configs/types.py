"""Field types that are annotated with their range, which `schema` enforces."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le, Lt

Count = Annotated[int, Ge(1)]
Index = Annotated[int, Ge(0)]
Depth = Annotated[int, Ge(1), Le(256)]
Seed = Annotated[int, Ge(0), Lt(2**63)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Probability = Annotated[float, Ge(0), Le(1)]
Fraction = Annotated[float, Ge(0), Lt(1)]


def make_field(factory: Callable[..., Any], **values: Any) -> Any:
  """Returns a dataclass field whose default is `factory(**values)`."""
  return dataclasses.field(default_factory=lambda: factory(**values))
