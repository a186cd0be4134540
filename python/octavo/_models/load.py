"""From a checkpoint to a transformers model that runs on Octavo."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from octavo._arguments import FLOATS, check_choice
from octavo._devices import best_device
from octavo._int4.weight import Int4Weight
from octavo._models import files, layers, skeleton, survey
from octavo._models.checkpoint import Checkpoint, Stored, format_of
from octavo._models.convert import convert
from octavo._models.recipe import FORMATS, Format
from octavo._operands import INPUT_FORMATS, AnyWeight, InputFormat
from octavo._quantize import dequantize
from octavo._regrid import BlockScaled, stacked, transposed
from octavo.nn._linear import linear_of


def from_pretrained(
    source: str | Path,
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    format: Format | None = None,
    input_format: InputFormat | None = None,
) -> Any:
    """Loads a block-FP8, compressed-tensors FP8 or INT8, or QServe checkpoint into transformers.

    Only safetensors files are read, and no code from the checkpoint is run.

    Args:
        source: A folder, or a model's name on the Hugging Face hub.
        device: By default the best one present.
        dtype: That of the activations and the unquantised weights. By default the config's.
        format: Quantises an unquantised checkpoint, as `convert` does, once it is loaded.
        input_format: As in `octavo.linear`. By default it is what the checkpoint's config says,
            which is `"none"` where only the weights are quantised.
    """
    check_choice("dtype", dtype, (*FLOATS, None))
    check_choice("format", format, (*FORMATS, None))
    check_choice("input_format", input_format, (*INPUT_FORMATS, None))
    checkpoint = Checkpoint(source, dtype)
    if format and checkpoint.is_quantized:
        raise ValueError(f"format: expected None, as {checkpoint.folder} is already quantised")
    if not format and not checkpoint.is_quantized:
        raise ValueError(
            f"format: expected {' or '.join(FORMATS)}, as {checkpoint.folder} is not quantised"
        )
    place = best_device() if device is None else torch.device(device)
    model = _Loader(checkpoint, place, input_format).load()
    return convert(model, format, input_format=input_format) if format else model


class _Loader:
    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, input_format: InputFormat | None
    ) -> None:
        self._checkpoint, self._model, self._device = checkpoint, checkpoint.model, device
        self._asked = input_format

    def load(self) -> Any:
        checkpoint, model = self._checkpoint, self._model
        remaining = model.state_dict(keep_vars=True)
        made: dict[nn.Module, nn.Module | None] = {}
        for name, module in survey.replaceable(model).items():
            if module not in made:
                made[module] = (
                    self._linear(name, module)
                    if survey.is_linear(module)
                    else self._experts(name, module)
                )
            if (layer := made[module]) is not None:
                model.set_submodule(name, layer)
                for own in module.state_dict():
                    remaining.pop(f"{name}.{own}", None)
        self._fill(remaining)
        if (settings := checkpoint.folder / "generation_config.json").exists():
            model.generation_config = skeleton.transformers().GenerationConfig.from_dict(
                files.read_json(settings)
            )
        if "quantization_config" in checkpoint.config:
            model.config.quantization_config = checkpoint.config["quantization_config"]
        model.name_or_path = model.config.name_or_path = str(checkpoint.folder)
        return model.to(self._device).eval()

    def _linear(self, name: str, module: nn.Module) -> nn.Module | None:
        if not self._checkpoint.holds_codes(f"{name}.weight"):
            return None
        blank = dict(module.named_parameters())
        weight = self._weight(f"{name}.weight", blank["weight"])
        assert not isinstance(weight, Tensor)
        if survey.is_conv1d(module) and isinstance(weight, BlockScaled):
            weight = transposed(weight)
        bias = self._plain(f"{name}.bias", blank["bias"]) if "bias" in blank else None
        return linear_of(weight, bias, self._input_format(weight), survey.is_conv1d(module))

    def _experts(self, name: str, module: nn.Module) -> nn.Module | None:
        checkpoint, stacks = self._checkpoint, layers.stacked_names(module)
        samples = f"{name}.down_proj", checkpoint.expert_weight(name, 0, "down_proj")
        if not any(map(checkpoint.holds_codes, samples)):
            return None
        blanks = [module.get_parameter(each) for each in stacks]
        if checkpoint.has_stack(samples[0]):
            gate_up, down = (
                self._weight(f"{name}.{each}", blank)
                for each, blank in zip(stacks, blanks, strict=True)
            )
            return self._grouped(module, gate_up, down)
        firsts, downs = (
            self._one_by_one(f"{name}.{each}", blank)
            for each, blank in zip(stacks, blanks, strict=True)
        )
        if (layer := self._grouped(module, _stacked(firsts), _stacked(downs))) is not None:
            return layer
        dtype = blanks[0].dtype
        experts = [
            {each: self._any_linear(weight, dtype) for each, weight in (first | down).items()}
            for first, down in zip(firsts, downs, strict=True)
        ]
        return layers.looped_experts_for(module, experts)

    def _grouped(
        self, module: nn.Module, gate_up: Stored | None, down: Stored | None
    ) -> nn.Module | None:
        """None unless a grouped kernel takes both stacks."""
        if not isinstance(gate_up, BlockScaled) or not isinstance(down, BlockScaled):
            return None
        if format_of(gate_up) != format_of(down):
            return None
        return layers.experts_for(module, gate_up, down, self._input_format(down))

    def _any_linear(self, weight: Stored, dtype: torch.dtype) -> nn.Module:
        if not isinstance(weight, Tensor):
            return linear_of(weight, None, self._input_format(weight))
        layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        layer.weight = nn.Parameter(weight.to(dtype), requires_grad=False)
        return layer

    def _input_format(self, weight: AnyWeight) -> InputFormat | None:
        return self._asked or self._checkpoint.input_format(weight)

    def _one_by_one(self, name: str, blank: Tensor) -> list[dict[str, Stored]]:
        """Each expert's share of a stacked tensor."""
        module, _, stack = name.rpartition(".")
        experts: list[dict[str, Stored]] = [{} for _ in blank]
        for expert, projection, matrix in layers.unstacked(stack, blank):
            stored = self._checkpoint.expert_weight(module, expert, projection)
            experts[expert][projection] = self._checkpoint.read(stored, matrix.shape, self._device)
        return experts

    def _weight(self, name: str, blank: Tensor) -> Stored:
        return self._checkpoint.read(
            name, blank.shape, self._device, survey.is_conv1d(self._owner(name))
        )

    def _owner(self, name: str) -> nn.Module:
        owner: nn.Module = self._model.get_submodule(name.rpartition(".")[0])
        return owner

    def _plain(self, name: str, blank: Tensor) -> Tensor:
        """Dequantises the weights of a module that no layer can stand in for."""
        kept = set(getattr(self._model, "_keep_in_fp32_modules_strict", None) or ())
        if blank.dtype == torch.float16:
            kept.update(getattr(self._model, "_keep_in_fp32_modules", None) or ())
        in_fp32 = blank.is_floating_point() and any(
            re.search(rf"(^|\.){each}($|\.)", name) for each in kept
        )
        dtype = torch.float32 if in_fp32 else blank.dtype
        if survey.is_experts(self._owner(name)) and not self._checkpoint.has_stack(name):
            experts = self._one_by_one(name, blank)
            return torch.stack(
                [torch.cat([_values(w, dtype) for w in each.values()]) for each in experts]
            )
        weight = self._weight(name, blank)
        if (
            isinstance(weight, Tensor)
            and blank.is_floating_point()
            and not weight.is_floating_point()
        ):
            raise self._checkpoint.refusal(name, f"floating-point values, got {weight.dtype}")
        flipped = isinstance(weight, Int4Weight) and survey.is_conv1d(self._owner(name))
        return _values(weight, dtype).mT.contiguous() if flipped else _values(weight, dtype)

    def _fill(self, blanks: dict[str, Tensor]) -> None:
        """Tied tensors stay tied, unless the checkpoint has different values for them."""
        ties: dict[Tensor, list[str]] = {}
        for name, blank in blanks.items():
            ties.setdefault(blank, []).append(name)
        for blank, names in ties.items():
            stored = list(filter(self._checkpoint.has, names))
            if not stored and skeleton.recompute(self._model, names):
                continue
            values = {name: self._plain(name, blank) for name in stored or names[:1]}
            if isinstance(blank, nn.Parameter):
                values = {
                    name: nn.Parameter(each, requires_grad=False) for name, each in values.items()
                }
            first = next(iter(values.values()))
            for name in names:
                value = values.get(name, first)
                tied = value is first or torch.equal(value, first)
                setattr(self._owner(name), name.rpartition(".")[2], first if tied else value)


def _values(weight: Stored, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) if isinstance(weight, Tensor) else dequantize(weight, dtype)


def _stacked(experts: list[dict[str, Stored]]) -> BlockScaled | None:
    """None unless all have one format and one block."""
    weights = [weight for each in experts for weight in each.values()]
    scaled = [weight for weight in weights if isinstance(weight, BlockScaled)]
    if len(scaled) < len(weights) or len({(format_of(each), each.block) for each in scaled}) > 1:
        return None
    return stacked(scaled, len(experts))
