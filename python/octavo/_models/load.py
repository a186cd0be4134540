"""From a checkpoint to a transformers model that runs on Octavo."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from octavo._arguments import FLOATS, check_choice
from octavo._devices import best_device
from octavo._models.checkpoint import Checkpoint
from octavo._models.recipe import FORMATS, Format, Recipe
from octavo._operands import INPUT_FORMATS, InputFormat


@torch.no_grad()
def from_pretrained(
    source: str | Path,
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    format: Format | None = None,
    input_format: InputFormat | None = None,
    revision: str | None = None,
    attn_implementation: str | Mapping[str, str] | None = None,
    device_map: str | Mapping[str, torch.device | str | int] | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
) -> Any:
    """Loads a quantised checkpoint into transformers' model for it.

    Only safetensors files are read, and no code from the checkpoint is run.

    Args:
        source: A folder, or a model's name on the Hugging Face hub.
        device: By default the best one present.
        dtype: That of the activations and the unquantised weights. By default the config's.
        format: Quantises an unquantised checkpoint as it is read, as `convert` would.
        input_format: As in `octavo.linear`. By default it is what the checkpoint's config says,
            which is `"none"` where only the weights are quantised.
        revision, attn_implementation, device_map, max_memory: As in transformers, except that
            nothing can be offloaded. `device_map` takes the place of `device`.
    """
    check_choice("dtype", dtype, (*FLOATS, None))
    check_choice("format", format, (*FORMATS, None))
    check_choice("input_format", input_format, (*INPUT_FORMATS, None))
    if device is not None and device_map is not None:
        raise ValueError(f"device: expected None beside a device_map, got {device!r}")
    place = None
    if device_map is None:
        place = best_device() if device is None else torch.device(device)
    checkpoint = Checkpoint(source, revision)
    if format and checkpoint.is_quantized:
        raise ValueError(f"format: expected None, as {checkpoint.folder} is already quantised")
    from octavo._models.fill import filled  # These need transformers.
    from octavo._models.intake import Intake

    def plan(model: Any) -> Recipe | None:
        return format and Recipe.of(model, format, input_format=input_format)

    given = {
        "attn_implementation": attn_implementation,
        "device_map": device_map,
        "max_memory": max_memory,
    }
    options = {name: value for name, value in given.items() if value is not None}
    is_refused = not format and not checkpoint.is_quantized
    # Codes with no config look unquantised, and a dry run names them.
    intake = Intake(checkpoint, dtype, plan, is_dry=is_refused, **options)
    if is_refused:
        raise ValueError(
            f"format: expected {' or '.join(FORMATS)}, as {checkpoint.folder} is not quantised"
        )
    intake.warn_of_unused()
    return filled(intake, place, input_format)
