"""A checkpoint's weights, by the names that its model has for them."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from octavo._arguments import resolve_block
from octavo._int4.weight import STORED_NAMES, Int4Weight
from octavo._models import files, scheme, skeleton
from octavo._models.layers import unstacked
from octavo._operands import AnyWeight, InputFormat
from octavo._quantize import QuantizedTensor
from octavo._regrid import BlockScaled
from octavo._scales import scales_shape
from octavo._weight import CODE_TYPES, SCALE_TYPES, Weight

Stored = Tensor | AnyWeight

_MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


class Checkpoint:
    """Every refusal names the file, and the tensor or key."""

    def __init__(self, source: str | Path, dtype: torch.dtype | None = None) -> None:
        skeleton.transformers()
        self.folder = files.find_folder(source)
        self.config_path = self.folder / "config.json"
        self.config = files.read_json(self.config_path)
        self._schemes = scheme.schemes(self.config_path, self.config)
        self._formats = {
            CODE_TYPES[each.format]: each.format for each in self._schemes if each.block is not None
        }
        self.files = files.TensorFiles(self.folder)
        self.model = skeleton.build(self.config_path, self.config, dtype)
        self.keys = skeleton.model_names(self.model, self.files.entries)

    @property
    def is_quantized(self) -> bool:
        entries = self.files.entries.items()
        return any(key.endswith(".qweight") or self._is_codes(entry) for key, entry in entries)

    def input_format(self, weight: AnyWeight) -> InputFormat | None:
        """What the config says. Where its groups differ, unquantised inputs suit them all."""
        said = {each.input_format for each in self._schemes if each.format == format_of(weight)}
        return "none" if len(said) > 1 else next(iter(said), None)

    def has(self, name: str) -> bool:
        return name in self.keys or _sibling(name, "qweight") in self.keys

    def has_stack(self, name: str) -> bool:
        """Whether experts are stored stacked. transformers splits their codes, but not scales."""
        return name.endswith("_proj") and (name in self.keys or self._scales_of(name) is not None)

    def holds_codes(self, name: str) -> bool:
        if name not in self.keys:
            return self.has(name)
        return self._is_codes(self.files.entries[self.keys[name]])

    def expert_weight(self, experts: str, expert: int, projection: str) -> str:
        """The name of one expert's weight, where they are stored one by one."""
        usual, other = (
            f"{experts}.{expert}.{each}.weight" for each in (projection, _MIXTRAL_NAMES[projection])
        )
        return other if self.has(other) else usual

    def read(
        self, name: str, shape: Sequence[int], device: torch.device, transposed: bool = False
    ) -> Stored:
        """A copy of a tensor, with its scales if it has any.

        `shape` is the model's. Where that is `transposed`, a 4-bit weight still is not.
        """
        if name not in self.keys and self.has(name):
            return self._read_int4(name, shape[::-1] if transposed else shape, device)
        scales = self._scales_of(name)
        if name not in self.keys and self.has_stack(name):
            tensor = self._gathered(name, shape, device)
        else:
            tensor = self._shaped(name, shape, device)
        is_fp8 = tensor.is_floating_point() and tensor.element_size() == 1
        if not self._formats and is_fp8:
            raise self.refusal(
                name,
                f"no FP8 codes, as {self.config_path.name} has no quantization_config for them",
            )
        if tensor.dtype not in self._formats:
            if not is_fp8 and (scales is None or not self._formats):
                return tensor
            types = " or ".join(str(each).removeprefix("torch.") for each in self._formats)
            raise self.refusal(name, f"{types} codes, got {tensor.dtype}")
        if scales is None:
            raise self.refusal(
                name, f"its scales in {self.keys[name]}_scale_inv or _scale, but they are missing"
            )
        return self._with_scales(tensor, scales, transposed)

    def refusal(self, name: str, expected: str) -> ValueError:
        key = self.keys.get(name, name)
        path = self.files.entries[key].path if name in self.keys else self.files.source
        return ValueError(f"{path}: {key}: expected {expected}")

    def _is_codes(self, entry: files.Entry) -> bool:
        """Integers have other uses, so only the config can make them codes."""
        return entry.dtype.startswith("F8") or (entry.dtype == "I8" and torch.int8 in self._formats)

    def _scales_of(self, name: str) -> str | None:
        return next(
            (name + each for each in skeleton.SCALE_SUFFIXES if name + each in self.keys), None
        )

    def _shaped(self, name: str, shape: Sequence[int], device: torch.device) -> Tensor:
        tensor = self._tensor(name, device)
        if tensor.shape != tuple(shape):
            raise self.refusal(
                name, f"shape {list(shape)} as the config implies, got {list(tensor.shape)}"
            )
        return tensor

    def _gathered(self, name: str, shape: Sequence[int], device: torch.device) -> Tensor:
        module, _, stack = name.rpartition(".")
        parts = [
            self._shaped(self.expert_weight(module, expert, projection), blank.shape, device)
            for expert, projection, blank in unstacked(stack, torch.empty(shape, device="meta"))
        ]
        return torch.cat(parts).view(shape)

    def _tensor(self, name: str, device: torch.device) -> Tensor:
        if name not in self.keys:
            raise self.refusal(name, "this tensor, but it is missing")
        return self.files.read(self.keys[name]).to(device, copy=True)

    def _with_scales(self, codes: Tensor, name: str, transposed: bool) -> BlockScaled:
        scales = self._tensor(name, torch.device("cpu"))
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        if scales.dtype not in SCALE_TYPES:
            raise self.refusal(name, f"fp32, bf16, fp16 or e8m0, got {scales.dtype}")
        scales = scales.float()
        if not scales.isfinite().all():
            raise self.refusal(name, "finite scales, got NaN or infinity")
        format = self._formats[codes.dtype]
        blocks = [each.block for each in self._schemes if each.format == format and each.block]
        if transposed:  # Its channels may be its columns.
            blocks += [block[::-1] for block in blocks]
        shapes = []
        for stored in dict.fromkeys(blocks):
            block = resolve_block(stored, codes.shape)
            shapes.append(shape := scales_shape(codes.shape, block))
            # Writers drop axes of length 1, or give a lone scale one.
            lean = scales.squeeze().shape == tuple(size for size in shape if size != 1)
            if list(scales.shape) == shape or (lean and scales.dim() != len(shape)):
                return _scaled(format, codes, scales.view(shape).to(codes.device), block)
        raise self.refusal(name, f"shape {' or '.join(map(str, shapes))}, got {list(scales.shape)}")

    def _read_int4(self, name: str, shape: Sequence[int], device: torch.device) -> Int4Weight:
        per_channel = (
            _sibling(name, "s1_szeros") in self.keys
            and _sibling(name, "s2_scales") not in self.keys
        )
        wanted = [
            "packed",
            "scales",
            *(["zeros"] if per_channel else ["group_scales", "group_zeros"]),
        ]
        tensors = {
            each: self._tensor(_sibling(name, STORED_NAMES[each]), device) for each in wanted
        }
        try:
            weight = Int4Weight(**tensors, shape=shape, check=True)
        except ValueError as error:
            subject, _, expected = str(error).partition(": expected ")
            stored = STORED_NAMES.get(subject.removeprefix("weight."), "qweight")
            raise self.refusal(_sibling(name, stored), expected) from None
        if not weight.scales.isfinite().all():
            raise self.refusal(_sibling(name, "s1_scales"), "finite scales, got NaN or infinity")
        return weight


def format_of(weight: AnyWeight) -> str:
    if isinstance(weight, Weight):
        return weight.format
    return "qserve" if isinstance(weight, Int4Weight) else "fp8"


def _scaled(format: str, codes: Tensor, scales: Tensor, block: tuple[int, int]) -> BlockScaled:
    """Callers rely on FP8 checkpoints giving `Fp8Linear` and `Fp8Experts`, which hold this type."""
    if codes.dtype == torch.float8_e4m3fn:
        return QuantizedTensor(codes, scales, block)
    return Weight(format, codes, scales, block)


def _sibling(weight: str, name: str) -> str:
    return f"{weight.removesuffix('.weight')}.{name}"
