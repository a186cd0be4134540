"""A module's weights as `[N, K]` matrices: a linear layer has one, and each expert two or three."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from torch import Tensor, nn

from octavo._models import survey


@dataclass(frozen=True)
class Slot:
    module: str
    parameter: str
    is_transposed: bool
    expert: int | None = None
    part: int = 0
    parts: int = 1

    @property
    def parameter_name(self) -> str:
        """Within the whole model."""
        return f"{self.module}.{self.parameter}"

    @property
    def projection(self) -> str:
        return ("gate_proj", "up_proj")[self.part] if self.parts > 1 else self.parameter

    @property
    def name(self) -> str:
        """The key of such a matrix where it is stored by itself."""
        if self.expert is None:
            return self.parameter_name
        return f"{self.module}.{self.expert}.{self.projection}.weight"

    def whole_in(self, tensor: Tensor) -> Tensor:
        """The matrix of the parameter that it is a part of."""
        matrix = tensor if self.expert is None else tensor[self.expert]
        return matrix.mT if self.is_transposed else matrix

    def part_of(self, tensor: Tensor) -> Tensor:
        return self.whole_in(tensor).chunk(self.parts)[self.part]


def slots_of(name: str, module: nn.Module) -> Iterator[Slot]:
    is_transposed = survey.is_transposed(module)
    if survey.is_linear(module):
        yield Slot(name, "weight", is_transposed)
        return
    for stack in survey.weight_names(module):
        yield from slots_in(name, stack, len(module.get_parameter(stack)), is_transposed)


def slots_in(module: str, stack: str, experts: int, is_transposed: bool = False) -> Iterator[Slot]:
    parts = 2 if stack == "gate_up_proj" else 1
    for expert, part in product(range(experts), range(parts)):
        yield Slot(module, stack, is_transposed, expert, part, parts)
