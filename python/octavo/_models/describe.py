"""A model's `quantization_config`."""

import warnings
from collections.abc import Collection
from typing import Any

from torch import nn

from octavo._formats.writing import Writer
from octavo._models import survey
from octavo._models.compatibility import Contents, Shapes, is_unstacked
from octavo._models.slots import slots_in


def config(
    model: nn.Module, writer: Writer, layers: Collection[str], quantized: Shapes, plain: Shapes
) -> dict[str, Any]:
    """`layers` names the quantised modules. Readers take any that it does not list to be so too.

    transformers goes by the model's names and other readers by the files', so it lists both.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    unquantized = set()
    for name, module in modules.items():
        if name in layers:
            continue
        is_linear = isinstance(module, nn.Linear) or survey.is_linear(module)
        if is_linear or survey.holds_experts(name, module):
            unquantized.add(name)
        if is_unstacked(module, writer):
            for own, stack in module.named_parameters():
                slots = slots_in(name, own, len(stack))
                unquantized.update(slot.name.removesuffix(".weight") for slot in slots)
    for key, shape in plain.items():
        layer, _, tensor = key.rpartition(".")
        if len(shape) > 1 and (tensor == "weight" or layer.endswith(".experts")):
            unquantized.add(layer)
    contents = Contents(model, writer, {name: modules[name] for name in layers}, quantized, plain)
    for what in contents.misread():
        warnings.warn(
            f"transformers misreads {what} in this format, and may give no error; "
            "load such a checkpoint with octavo.from_pretrained",
            stacklevel=2,
        )
    classes = ["Conv1D", "Linear"] if contents.has_conv1d else ["Linear"]
    return contents.adapted(writer.config(classes, sorted(unquantized)))
