"""The tensors and the config that `save_pretrained` writes for a model of Octavo's layers."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from octavo._formats import writing
from octavo._formats.files import CPU
from octavo._formats.matrix import Matrix, format_of, from_weight, of_expert, transposed
from octavo._formats.scheme import Scheme, is_packed
from octavo._int4.weight import Int4Weight, int4_expert
from octavo._models import compatibility, describe, names, survey
from octavo._models.proxies import Catalogue
from octavo._operands import AnyWeight
from octavo.nn import QuantizedExperts, QuantizedLinear
from octavo.nn._frozen import FrozenModule


def checkpoint_of(
    model: Any, conversions: Sequence[Any], given: Mapping[str, Tensor] | None = None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """`given` is a state dict to save in place of the model's own."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: x for name, x in modules.items() if isinstance(x, FrozenModule)}
    plain = _unquantized_state(modules)
    if given is not None:
        layers = _loaded_from(given, layers)
        plain = {x: y for x, y in given.items() if x in plain or not _owner(x, layers)}
    plain = remove_tied_weights_from_state_dict(plain, model)
    for key in model._keys_to_ignore_on_save or ():
        plain.pop(key, None)
    catalogue, proxies, unusual = Catalogue(), {}, set()
    for name, layer in layers.items():
        for own, weight in _weights_of(layer):
            proxies[f"{name}.{own}"] = _proxy(catalogue, layer, weight)
            if getattr(layer, "down_proj_bias", None) is not None or layer._is_transposed:
                unusual.add(f"{name}.{own}")
    # These cannot be fused again, as some of their parts may be quantised.
    linears = [f"{name}.weight" for name, x in modules.items() if survey.is_linear(x)]
    apart = {key: plain.pop(key) for key in linears if key in plain}

    def laid_out(kept: set[str]) -> tuple[dict[str, Matrix], dict[str, Scheme]]:
        stored = names.stored_one_by_one(model, conversions, proxies, kept)
        matrices = {key: catalogue.matrix_or_stack(proxy, CPU) for key, proxy in stored.items()}
        inputs = {key: catalogue.sheets(proxy)[0].input_format for key, proxy in stored.items()}
        quantized = {key: x for key, x in matrices.items() if not isinstance(x, Tensor)}
        return matrices, writing.schemes_of(quantized, inputs)

    matrices, schemes = laid_out(unusual)
    if writing.Writer(schemes).takes_stacks and not names.splits_experts(conversions):
        matrices, schemes = laid_out(set(proxies))
    writer = writing.Writer(schemes, all(len(matrices[key].shape) == 3 for key in schemes))
    state = names.as_stored(model, conversions, plain)
    compatibility.unstack(model, writer, state)
    state |= names.stored_one_by_one(model, conversions, apart, ())
    state |= {key: x.contiguous() for key, x in matrices.items() if isinstance(x, Tensor)}
    shapes = {key: matrix.shape for key, matrix in matrices.items() if key in schemes}
    config = describe.config(model, writer, layers, shapes, {x: y.shape for x, y in state.items()})
    seen = set()
    for key, matrix in matrices.items():
        if not isinstance(matrix, Tensor):
            for name, tensor in writer.tensors(key, matrix).items():
                # A layer with two names is saved twice, and transformers refuses shared memory.
                state[name] = tensor.clone() if tensor.data_ptr() in seen else tensor
                seen.add(tensor.data_ptr())
    return state, config


def _unquantized_state(modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """A whole state dict would unpack every 4-bit weight at once, on its device."""
    state: dict[str, Tensor] = {}
    for name, module in modules.items():
        if isinstance(module, FrozenModule):
            state |= {key: x.detach() for key, x in module.named_parameters(name)}
        else:
            module._save_to_state_dict(state, name and f"{name}.", keep_vars=False)
    return state


def _loaded_from(
    state: Mapping[str, Tensor], layers: Mapping[str, FrozenModule]
) -> dict[str, FrozenModule]:
    """Copies of the layers that the state dict has weights for."""
    own: dict[str, dict[str, Tensor]] = {}
    for key, tensor in state.items():
        name = _owner(key, layers)
        part = key.removeprefix(f"{name}.")
        if name in layers and part not in layers[name]._parameters:
            own.setdefault(name, {})[part] = tensor
    copies = {name: copy.deepcopy(layers[name]).to(CPU) for name in own}
    for name, layer in copies.items():
        layer.load_state_dict(own[name], strict=False)
    return copies


def _owner(key: str, layers: Mapping[str, FrozenModule]) -> str:
    """The layer that a tensor belongs to, or else an empty name."""
    while key and key not in layers:
        key = key.rpartition(".")[0]
    return key


def _weights_of(layer: nn.Module) -> Iterator[tuple[str, AnyWeight]]:
    if isinstance(layer, QuantizedLinear):
        yield "weight", layer.quantized
    elif isinstance(layer, QuantizedExperts):
        first = "gate_up_proj" if layer.gated else "up_proj"
        yield from zip((first, "down_proj"), layer.quantized, strict=True)


def _proxy(catalogue: Catalogue, layer: FrozenModule, weight: AnyWeight) -> Tensor:
    matrix: Matrix = from_weight(weight.to(CPU))
    assert not isinstance(matrix, Tensor)
    format, is_stack = format_of(matrix), len(weight.shape) == 3
    inputs = writing.used_inputs(format, layer.input_format, is_stack)
    if layer._is_transposed and not is_packed(format, inputs):
        matrix = transposed(matrix)
    return catalogue.proxy_of("", matrix.shape, partial(_part, matrix), inputs, True)


def _part(matrix: Matrix, expert: int | None, _: torch.device) -> Matrix:
    if isinstance(matrix, Int4Weight) and expert is not None:
        return int4_expert(matrix, expert)
    return matrix if expert is None else of_expert(matrix, expert)
