"""The layer with PyTorch around its two products, for act-order and for custom activations."""

from functools import reduce

import torch
from torch import Tensor

from octavo import _native
from octavo._gather import is_reordered
from octavo._grouped import grouped_matmul
from octavo._moe.call import Activation, Call, moe_arguments
from octavo._moe.gate import gated
from octavo._operands import AnyWeight
from octavo._quantize import QuantizedTensor, quantize
from octavo._weight import Weight


def moe_in_steps(
    call: Call, activation: Activation | None, out_dtype: torch.dtype | None
) -> Tensor:
    """`activation` takes the place of the gate, whose layout then only gives the shapes."""
    stand_ins = call._replace(gate_up=_in_order(call.gate_up), down=_in_order(call.down))
    _native.check_moe(*moe_arguments(stand_ins), out_dtype)
    x, experts = call.x, call.down.shape[0]
    assert isinstance(x, Tensor)
    ids, order = _local_ids(call).sort(stable=True)
    offsets = torch.searchsorted(ids, torch.arange(experts + 1, device=x.device))
    weights = call.expert_weights.detach().flatten()[order, None].float()
    product_type = torch.float32 if x.dtype == torch.float16 else x.dtype  # fp16 could overflow.

    def product(rows: Tensor, weight: AnyWeight) -> Tensor:
        return grouped_matmul(
            _inputs(rows, x.dtype, weight, call.input_format), weight, offsets=offsets,
            out_dtype=product_type, batch_invariant=call.batch_invariant, max_sms=call.max_sms,
        )  # fmt: skip

    def biased(products: Tensor, bias: Tensor | None) -> Tensor:
        if bias is None or experts == 0:
            return products
        return products.float() + bias.detach()[ids.clamp(0, experts - 1)]

    first = product(
        torch.atleast_2d(x).flatten(0, -2)[order // call.expert_ids.shape[-1]], call.gate_up
    )
    first = biased(first * weights if call.weights_on_input else first, call.gate_up_bias)
    if activation is None:
        hidden = gated(first, call.gate, call.limit)
    else:
        hidden = activation(first.to(product_type))
    results = biased(product(hidden, call.down), call.down_bias).float()
    results = results * (call.scale if call.weights_on_input else weights * call.scale)
    # Other experts' rows were never written.
    results = results.where(((ids >= 0) & (ids < experts))[:, None], 0)
    results = results[order.argsort()].view(*call.expert_ids.shape, x.shape[-1])
    return (_summed(results, call) if call.combine else results).to(out_dtype or x.dtype)


def _in_order(weight: AnyWeight) -> AnyWeight:
    """A reordered weight may be padded, so the checks see a blank of its true shape."""
    if not is_reordered(weight):
        return weight
    code = torch.empty((), dtype=torch.float8_e4m3fn, device=weight.device)
    scales = code.new_empty((*weight.shape[:-2], 1, 1), dtype=torch.float32)
    return QuantizedTensor(code.expand(weight.shape), scales, (None, None))


def _local_ids(call: Call) -> Tensor:
    ids, table = call.expert_ids.flatten().long(), call.expert_map
    if table is None:
        return ids - call.first_expert
    known = ids.clamp(0, len(table) - 1)
    return table[known].long().where(known == ids, -1)


def _inputs(
    rows: Tensor, dtype: torch.dtype, weight: AnyWeight, input_format: str | None
) -> Tensor | QuantizedTensor:
    is_fp8 = isinstance(weight, QuantizedTensor) or (
        isinstance(weight, Weight) and weight.format == "fp8"
    )
    if is_fp8 and input_format in ("fp8", None):
        return quantize(rows, weight.block[1])
    return rows.to(dtype)


def _summed(results: Tensor, call: Call) -> Tensor:
    if call.batch_invariant and results.shape[-2] > 0:  # `sum` chooses its order by the shape.
        return reduce(torch.add, results.unbind(-2))
    return results.sum(-2)
