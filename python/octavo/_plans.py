"""Forces each of the plans that the cost model chooses among. For tests and tuning."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from octavo._matmul import operands_of


@dataclass(frozen=True)
class Plan:
    """Valid for operands with the shapes, strides and blocks of those it was listed for."""

    index: int
    description: str
    batch_invariant: bool
    max_sms: int

    def run(
        self,
        a: object,
        b: object,
        out: Tensor,
        bias: Tensor | None = None,
        *,
        constant_weights: bool = False,
    ) -> Tensor:
        options = (bias, self.batch_invariant, self.max_sms, constant_weights)
        ops, operands = operands_of(a, b)
        ops.run_plan(*operands, out, *options, self.index)
        return out


def all_plans(
    a: object, b: object, *, batch_invariant: bool = False, max_sms: int = 0
) -> Sequence[Plan]:
    options = (None, batch_invariant, max_sms)
    ops, operands = operands_of(a, b)
    text = ops.list_plans(*operands, None, *options)
    _chosen, *lines = text.splitlines()
    return [Plan(index, line, batch_invariant, max_sms) for index, line in enumerate(lines)]
