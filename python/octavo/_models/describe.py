"""A model's `quantization_config`, and what transformers would make of a checkpoint with it."""

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from octavo._formats.writing import Writer
from octavo._models import names, survey
from octavo.nn import QuantizedExperts, QuantizedLinear

Shapes = Mapping[str, Sequence[int]]
"""Of tensors, by their keys in the files."""


def config(
    model: nn.Module, writer: Writer, layers: Collection[str], quantized: Shapes, plain: Shapes
) -> dict[str, Any]:
    """`layers` names the quantised modules. Readers take any that it does not list to be so too.

    transformers goes by the model's names and other readers by the files', so it lists both.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    unquantized = {
        name
        for name, module in modules.items()
        if name not in layers and (survey.is_linear(module) or survey.holds_experts(name, module))
    }
    for key, shape in plain.items():
        layer, _, tensor = key.rpartition(".")
        if len(shape) > 1 and (tensor == "weight" or layer.endswith(".experts")):
            unquantized.add(layer)
    chosen = [modules[name] for name in layers]
    for what in _misread(model, writer, chosen, quantized, plain):
        warnings.warn(
            f"transformers misreads {what} in this format, and may give no error; "
            "load such a checkpoint with octavo.from_pretrained",
            stacklevel=2,
        )
    classes = ["Conv1D", "Linear"] if any(map(_is_conv1d, chosen)) else ["Linear"]
    return writer.config(classes, sorted(unquantized))


def _misread(
    model: Any, writer: Writer, layers: Sequence[nn.Module], quantized: Shapes, plain: Shapes
) -> Iterator[str]:
    """The faults of transformers 5.27 as it dequantises, which try_architectures.py looks for."""
    if writer.method not in ("fp8", "compressed-tensors"):
        return
    has_experts = any(survey.is_experts(x) or isinstance(x, QuantizedExperts) for x in layers)
    if has_experts and not names.splits_experts(names.conversions_for_saving(model)):
        yield "this architecture's experts"
    if names.splits_weights(model):
        yield "this architecture's fused layers"
    blocks = ((shape[-2:], writer.schemes[key].block) for key, shape in quantized.items())
    if any(size % (side or 1) for each in blocks for size, side in zip(*each, strict=True)):
        yield "matrices that end in a short block"
    if writer.method == "fp8":
        return
    experts = {scheme for key, scheme in writer.schemes.items() if ".experts." in key}
    if has_experts and any(x.format == "nvfp4" or x.has_zeros for x in experts):
        yield "experts that have zeros or global scales"
    if any(map(_is_conv1d, layers)):
        yield "Conv1D layers"
    is_llama4 = any(type(module).__name__ == "Llama4TextExperts" for module in model.modules())
    if is_llama4 or names.converted_keys(model, (x for x in plain if x.endswith(".weight"))):
        yield "unquantised weights that it joins or splits"


def _is_conv1d(module: nn.Module) -> bool:
    return (
        module._is_transposed if isinstance(module, QuantizedLinear) else survey.is_conv1d(module)
    )
