"""Quantises a checkpoint into another, one file at a time."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from octavo._models import files, layers, survey
from octavo._models.checkpoint import Checkpoint
from octavo._models.recipe import Format, Recipe
from octavo._operands import InputFormat
from octavo._quantize import dequantize
from octavo.nn._frozen import stored

Report = Callable[[str, float | None], None]
"""Is told of each tensor that is done, with its relative error if it was quantised."""


class Quantization:
    def __init__(
        self,
        checkpoint: Checkpoint,
        format: Format,
        skip: Sequence[str],
        block: int | None,
        input_format: InputFormat | None,
    ) -> None:
        if checkpoint.is_quantized:
            raise ValueError(
                f"{checkpoint.folder}: expected unquantised weights, got quantised ones"
            )
        chosen = survey.worth_quantizing(checkpoint.model, skip)
        if not chosen:
            raise ValueError(f"{checkpoint.folder}: expected layers to quantise, but found none")
        self._checkpoint = checkpoint
        self.recipe = Recipe.of(format, block, input_format, chosen.values())
        self._config = checkpoint.config | {
            "quantization_config": self.recipe.config(checkpoint.model, chosen)
        }
        self._targets: dict[str, tuple[str, torch.Size, bool]] = {}
        for name, module in chosen.items():
            for weight, blank in self._weights_of(name, module):
                if weight not in checkpoint.keys:
                    raise checkpoint.refusal(weight, "this tensor, but it is missing")
                target = weight, blank.shape, survey.is_conv1d(module)
                self._targets[checkpoint.keys[weight]] = target

    def write(self, out: Path, device: torch.device, report: Report) -> None:
        """config.json comes last, so that nothing loads the folder before it is whole."""
        source = self._checkpoint.files
        places: dict[str, str] = {}
        total = 0
        for number, path in enumerate(source.paths, start=1):
            count = len(source.paths)
            file = (
                f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            )
            sizes = self._write_file(path, out / file, device, report)
            places |= dict.fromkeys(sizes, file)
            total += sum(sizes.values())
        if len(source.paths) > 1:
            _write_json(
                out / files.INDEX, {"metadata": {"total_size": total}, "weight_map": places}
            )
        for pattern in files.COMPANIONS:
            for path in self._checkpoint.folder.glob(pattern):
                if path.is_file() and path.suffix != ".py":
                    shutil.copyfile(path, out / path.name)
        _write_json(out / "config.json", self._config)
        for path in out.glob("*.safetensors"):
            shutil.copymode(out / "config.json", path)  # safetensors makes its files private.

    def _weights_of(self, name: str, module: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
        if survey.is_linear(module):
            yield f"{name}.weight", module.get_parameter("weight")
            return
        for stack in layers.stacked_names(module):
            if self._checkpoint.has(f"{name}.{stack}"):
                yield f"{name}.{stack}", module.get_parameter(stack)
                continue
            for expert, projection, matrix in layers.unstacked(stack, module.get_parameter(stack)):
                yield self._checkpoint.expert_weight(name, expert, projection), matrix

    def _write_file(
        self, path: Path, out: Path, device: torch.device, report: Report
    ) -> dict[str, int]:
        source = self._checkpoint.files
        tensors: dict[str, Tensor] = {}
        for key in [key for key, entry in source.entries.items() if entry.path == path]:
            if key not in self._targets:
                tensors[key] = source.read(key).clone()
                report(key, None)
                continue
            name, shape, transposed = self._targets[key]
            weight = self._checkpoint.read(name, shape, device)
            if not isinstance(weight, Tensor) or not weight.is_floating_point():
                raise self._checkpoint.refusal(name, "floating-point values")
            squares = 0.0
            for made, error in self._quantized(f"{path}: {key}", key, name, weight, transposed):
                tensors |= {each: value.cpu().contiguous() for each, value in made.items()}
                squares += _squared_norm(error)
            report(key, (squares / (_squared_norm(weight) or 1)) ** 0.5)
        try:
            save_file(tensors, out, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"{out}: could not be written: {error}") from None
        return {key: tensor.nbytes for key, tensor in tensors.items()}

    def _quantized(
        self, place: str, key: str, name: str, weight: Tensor, transposed: bool
    ) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
        """The tensors that stand for each part of a weight, and their difference from it."""
        if weight.dim() == 2:
            layer = self.recipe.linear(place, weight, conv1d=transposed)
            error = dequantize(layer.quantized).sub_(weight.mT if transposed else weight)
            yield layer.state_dict(prefix=key.removesuffix("weight")), error
        elif self.recipe.stores_stacks:
            stack = self.recipe.stack(place, weight)
            yield stored(key, stack), dequantize(stack).sub_(weight)
        else:
            module, _, stacked_name = name.rpartition(".")
            for expert, projection, matrix in layers.unstacked(stacked_name, weight):
                part = f"{module}.{expert}.{projection}.weight"
                yield from self._quantized(place, part, part, matrix, False)


def _squared_norm(values: Tensor) -> float:
    return float(
        torch.linalg.vector_norm(values, dim=-1, dtype=torch.float32).double().square().sum()
    )


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
