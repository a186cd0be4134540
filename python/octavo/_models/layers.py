"""Makes the layer that stands in for a module, and puts it in that module's place."""

import copy
import importlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from octavo._formats.matrix import Matrix, format_of, joined, stacked, to_weight
from octavo._int4.weight import Int4Weight
from octavo._models import survey
from octavo._models.slots import Slot, slots_of
from octavo._moe.call import Activation
from octavo._operands import InputFormat
from octavo._regrid import BlockScaled
from octavo.nn._experts import BiasedExperts, LoopedExperts, experts_of
from octavo.nn._frozen import FrozenModule
from octavo.nn._linear import linear_of

Read = Callable[[Slot], Matrix]


def layer_for(
    name: str,
    module: nn.Module,
    read: Read,
    input_format: InputFormat | None,
    dtype: torch.dtype | None = None,
) -> nn.Module | None:
    """None if no layer takes what is read. `dtype` is for any experts that are not quantised."""
    slots = list(slots_of(name, module))
    if survey.is_linear(module):
        weight = read(slots[0])
        if isinstance(weight, Tensor):
            return None
        bias = dict(module.named_parameters()).get("bias")
        layer: nn.Module | None = linear_of(
            to_weight(weight), bias, input_format, survey.is_conv1d(module)
        )
    else:
        layer = _grouped(module, slots, read, input_format)
        if layer is None and not survey.bias_names(module):
            layer = _looped(module, slots, read, input_format, dtype)
    if isinstance(layer, FrozenModule):
        layer._stands_in, layer._is_transposed = True, survey.is_transposed(module)
    return layer if layer is None else layer.train(module.training)


def put_in_place(model: nn.Module, name: str, layer: nn.Module) -> None:
    """accelerate's hook brings a module's inputs to its device, and so must move to the layer."""
    if (hook := getattr(model.get_submodule(name), "_hf_hook", None)) is not None:
        importlib.import_module("accelerate.hooks").add_hook_to_module(layer, hook)
    model.set_submodule(name, layer)


def _grouped(
    module: nn.Module, slots: list[Slot], read: Read, input_format: InputFormat | None
) -> nn.Module | None:
    stacks = []
    for _, own in itertools.groupby(slots, lambda slot: slot.parameter):
        if (stack := _stack(own, read)) is None:
            return None
        stacks.append(stack)
    gate_up, down = stacks
    if format_of(gate_up) != format_of(down):
        return None
    activation = _ModelsActivation(module)
    if names := survey.bias_names(module):
        biases = [module.get_parameter(name).detach() for name in names]
        return BiasedExperts(
            gate_up, down, biases, activation=activation, input_format=input_format
        )
    limit = getattr(module, "limit", None) or getattr(module, "swiglu_limit", None)
    if module.has_gate and _is_silu_gate(activation, limit):
        return experts_of(gate_up, down, limit=limit, input_format=input_format)
    return experts_of(gate_up, down, activation=activation, input_format=input_format)


def _stack(slots: Iterable[Slot], read: Read) -> BlockScaled | None:
    """None unless a grouped kernel takes it."""
    experts = []
    for _, own in itertools.groupby(slots, lambda slot: slot.expert):
        expert = joined([read(slot) for slot in own])
        if expert is None or isinstance(expert, (Tensor, Int4Weight)):
            return None
        experts.append(expert)
    stack = stacked(experts)
    experts.clear()  # Before repacking makes another copy.
    if stack is None or isinstance(stack, Tensor):
        return None
    weight = to_weight(stack)
    return weight if isinstance(weight, BlockScaled) else None


def _looped(
    module: nn.Module,
    slots: list[Slot],
    read: Read,
    input_format: InputFormat | None,
    dtype: torch.dtype | None,
) -> LoopedExperts:
    experts: dict[int | None, dict[str, nn.Module]] = {}
    for slot in slots:
        layer: nn.Module
        if isinstance(weight := read(slot), Tensor):
            layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
            layer.weight = nn.Parameter(weight.to(dtype=dtype), requires_grad=False)
        else:
            layer = linear_of(to_weight(weight), None, input_format)
        experts.setdefault(slot.expert, {})[slot.projection] = layer
    return LoopedExperts(list(experts.values()), _ModelsActivation(module))


class _ModelsActivation:
    """What an experts module applies between its two products."""

    def __init__(self, experts: nn.Module) -> None:
        self._shell: Any = copy.copy(experts)
        # It must not keep the unquantised weights alive, as accelerate's patches would.
        self._shell._parameters = {}
        for patch in ("forward", "_old_forward", "_hf_hook"):
            vars(self._shell).pop(patch, None)

    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor = (
            self._shell._apply_gate(x) if self._shell.has_gate else self._shell.act_fn(x)
        )
        return result


def _is_silu_gate(activation: Activation, limit: float | None) -> bool:
    """Models gate in many ways under the same names, so this asks the function itself."""
    gate = torch.linspace(-4, 4, 64, device="cpu", dtype=torch.float32).sinh().pow(3).view(2, -1)
    up = gate.flip(1) + 0.3
    bound = limit or torch.inf
    expected = nn.functional.silu(gate.clamp(max=bound)) * up.clamp(-bound, bound)
    return torch.allclose(activation(torch.cat([gate, up], 1)), expected, atol=1e-6)
