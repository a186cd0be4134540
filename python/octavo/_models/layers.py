"""Makes the layer that stands in for a module, and puts it in that module's place."""

import importlib
import itertools
from collections.abc import Callable, Iterable

from torch import Tensor, nn

from octavo._formats.matrix import Matrix, joined, stacked, to_weight
from octavo._int4.slicing import int4_joined
from octavo._int4.weight import Int4Weight, stack_of
from octavo._models import survey
from octavo._models.gates import gate_options
from octavo._models.slots import Slot, slots_of
from octavo._operands import AnyWeight, InputFormat
from octavo.nn._any_experts import experts_of
from octavo.nn._frozen import FrozenModule
from octavo.nn._linear import linear_of

Read = Callable[[Slot], Matrix]


def layer_for(
    name: str, module: nn.Module, read: Read, input_format: InputFormat | None
) -> nn.Module | None:
    """None if no layer takes what is read."""
    make = _linear if survey.is_linear(module) else _experts
    layer = make(module, list(slots_of(name, module)), read, input_format)
    if layer is None:
        return None
    layer._stands_in, layer._is_transposed = True, survey.is_transposed(module)
    return layer.train(module.training)


def put_in_place(model: nn.Module, name: str, layer: nn.Module) -> None:
    """accelerate's hook brings a module's inputs to its device, and so must move to the layer."""
    if (hook := getattr(model.get_submodule(name), "_hf_hook", None)) is not None:
        importlib.import_module("accelerate.hooks").add_hook_to_module(layer, hook)
    model.set_submodule(name, layer)


def _linear(
    module: nn.Module, slots: list[Slot], read: Read, input_format: InputFormat | None
) -> FrozenModule | None:
    if isinstance(weight := read(slots[0]), Tensor):
        return None
    bias = dict(module.named_parameters()).get("bias")
    return linear_of(to_weight(weight), bias, input_format, survey.is_conv1d(module))


def _experts(
    module: nn.Module, slots: list[Slot], read: Read, input_format: InputFormat | None
) -> FrozenModule | None:
    gate_up, down = (
        _stack(own, read) for _, own in itertools.groupby(slots, lambda slot: slot.parameter)
    )
    if gate_up is None or down is None:
        return None
    if isinstance(gate_up, Int4Weight) != isinstance(down, Int4Weight):
        return None
    stored = map(module.get_parameter, survey.bias_names(module))
    biases = dict(zip(("gate_up_bias", "down_bias"), stored, strict=False))
    return experts_of(gate_up, down, **biases, **gate_options(module), input_format=input_format)


def _stack(slots: Iterable[Slot], read: Read) -> AnyWeight | None:
    """None unless one format holds all its matrices."""
    experts = []
    for _, own in itertools.groupby(slots, lambda slot: slot.expert):
        parts = [read(slot) for slot in own]
        expert = int4_joined(packed) if (packed := _packed_alike(parts)) else joined(parts)
        if expert is None or isinstance(expert, Tensor):
            return None
        experts.append(expert)
    stack = stack_of(packed) if (packed := _packed_alike([*experts])) else stacked(experts)
    experts.clear()  # Before repacking makes another copy.
    return None if stack is None or isinstance(stack, Tensor) else to_weight(stack)


def _packed_alike(parts: list[Matrix]) -> list[Int4Weight]:
    """The parts, if all are in the same one of QServe's two forms."""
    packed = [part for part in parts if isinstance(part, Int4Weight)]
    is_alike = len(packed) == len(parts) and len({part.zeros is None for part in packed}) == 1
    return packed if is_alike else []
