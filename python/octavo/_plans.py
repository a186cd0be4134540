"""Lists and forces the plans that the cost model chooses among. For tests and tuning."""

from dataclasses import dataclass

from torch import Tensor

from octavo import _native
from octavo._operands import linear_arguments, matmul_arguments


@dataclass(frozen=True)
class Plan:
    """Valid for operands with the shapes, strides and blocks of those it was listed for."""

    index: int
    description: str
    microseconds: float  # What the cost model expects.
    batch_invariant: bool
    max_sms: int
    input_format: str | None

    def run(
        self,
        a: object,
        b: object,
        out: Tensor,
        bias: Tensor | None = None,
        *,
        constant_weights: bool = False,
        c: Tensor | None = None,
    ) -> Tensor:
        options = (bias, self.batch_invariant, self.max_sms)
        if isinstance(a, Tensor):
            _native.linear_out(
                *linear_arguments(a, b, self.input_format), out, *options, self.index
            )
        else:
            operands = matmul_arguments(a, b)
            _native.matmul_out(*operands, out, *options, constant_weights, c, self.index)
        return out


def all_plans(
    a: object,
    b: object,
    *,
    batch_invariant: bool = False,
    max_sms: int = 0,
    input_format: str | None = None,
) -> list[Plan]:
    """Those of `matmul`, or of `linear` if `a` is a plain tensor."""
    return _listed(a, b, batch_invariant, max_sms, input_format)[1:]


def chosen_plan(
    a: object, b: object, batch_invariant: bool, max_sms: int, input_format: str | None
) -> Plan:
    return _listed(a, b, batch_invariant, max_sms, input_format)[0]


def _listed(
    a: object, b: object, batch_invariant: bool, max_sms: int, input_format: str | None
) -> list[Plan]:
    options = (None, None, batch_invariant, max_sms)
    if isinstance(a, Tensor):
        text = _native.linear_plans(*linear_arguments(a, b, input_format), *options)
    elif input_format is None:
        text = _native.matmul_plans(*matmul_arguments(a, b), *options)
    else:
        raise ValueError(f"input_format: expected None for quantised inputs, got {input_format!r}")
    lines = (line.split(" ", 1) for line in text.splitlines())
    return [
        Plan(index, description, float(time), batch_invariant, max_sms, input_format)
        for index, (time, description) in enumerate(lines, start=-1)
    ]
