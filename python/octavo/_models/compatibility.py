"""What transformers 5.27 makes of a checkpoint, and the ways of writing one that suit it.

tools/try_architectures.py holds these rules to every architecture.
"""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION, HfQuantizer

from octavo._formats import compressed_tensors, fp8
from octavo._formats.scheme import PER_CHANNEL, Scheme, is_packed
from octavo._formats.writing import Writer
from octavo._models import names, survey
from octavo._models.slots import slots_in
from octavo.nn import QuantizedExperts, QuantizedLinear

Shapes = Mapping[str, Sequence[int]]
"""Of tensors, by their keys in the files."""

_DEQUANTIZES_AS_IT_LOADS = hasattr(HfQuantizer, "get_load_operations")  # 5.17 does not.


def is_unstacked(module: nn.Module, writer: Writer) -> bool:
    """Whether transformers gives each of these experts a module, as it does Llama 4's."""
    patch: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__, {})
    return writer.method in patch.get("quantization_methods", ())


def unstack(model: nn.Module, writer: Writer, plain: dict[str, Tensor]) -> None:
    """Splits the stacks of such experts, which are `[E, K, N]`, among unquantised tensors."""
    if not any(is_unstacked(module, writer) for module in model.modules()):
        return
    for key in list(plain):
        module, _, own = key.rpartition(".")
        if plain[key].dim() == 3 and module.endswith(".experts"):
            stack = plain.pop(key)
            slots = slots_in(module, own, len(stack), is_transposed=True)
            plain |= {slot.name: slot.part_of(stack).contiguous() for slot in slots}


@dataclass(frozen=True)
class Contents:
    """A checkpoint's. A model that is only in memory has no shapes."""

    model: Any
    writer: Writer
    layers: Mapping[str, nn.Module]
    """The modules that are quantised."""
    quantized: Shapes
    plain: Shapes

    @property
    def has_conv1d(self) -> bool:
        return any(
            x._is_transposed if isinstance(x, QuantizedLinear) else survey.is_conv1d(x)
            for x in self.layers.values()
        )

    def adapted(self, config: dict[str, Any]) -> dict[str, Any]:
        """Other programs pass over what this adds."""
        if self.writer.method != "compressed-tensors" or not self.quantized:
            return config
        if self._drops_joined_weights() and not self._schemes(of_experts=True):
            # It takes every weight that it joins for an expert, and keeps one with no scales only
            # if the first group whose pattern mentions experts is FP8.
            config = compressed_tensors.with_idle_fp8_group(config, "no_experts_are_quantized")
        if self._can_be_dequantized() and self._must_be_dequantized():
            config = config | {"dequantize": True}
        return config

    def misread(self) -> Iterator[str]:
        """What no way of writing avoids."""
        if self.writer.method not in ("fp8", "compressed-tensors"):
            return
        if self._has_stacks and not names.splits_experts(names.conversions_for_saving(self.model)):
            yield "this architecture's experts"
        if self._has_short_blocks():
            yield "matrices that end in a short block"
        if self.writer.method == "fp8":
            if names.splits_weights(self.model):
                yield "this architecture's fused layers"
            return
        experts = self._schemes(of_experts=True)
        if self._has_stacks and any(x.format == "nvfp4" or x.has_zeros for x in experts):
            yield "experts that have zeros or global scales"
        if self._has_stacks and any(x.format == "fp8" and x.block != PER_CHANNEL for x in experts):
            yield "experts in FP8 blocks"
        if self.has_conv1d and (self._has_packed_layers or not _DEQUANTIZES_AS_IT_LOADS):
            yield "Conv1D layers"
        elif not self._can_be_dequantized() and self._must_be_dequantized():
            yield "this model's mixed or fused layers"
        if experts and self._drops_joined_weights():
            yield "unquantised weights that it joins or splits"

    @property
    def _has_stacks(self) -> bool:
        layers = self.layers.values()
        return any(survey.is_experts(x) or isinstance(x, QuantizedExperts) for x in layers)

    @property
    def _has_packed_layers(self) -> bool:
        return any(is_packed(x.format, x.input_format) for x in self._dense_schemes())

    def _schemes(self, of_experts: bool) -> set[Scheme]:
        return {x for key, x in self.writer.schemes.items() if (".experts." in key) == of_experts}

    def _dense_schemes(self) -> set[Scheme]:
        """Experts that have a module each are dense layers too."""
        return self._schemes(False) if self._has_stacks else set(self.writer.schemes.values())

    def _has_short_blocks(self) -> bool:
        """compressed-tensors takes short blocks, but no short groups."""
        for key, (*_, rows, cols) in self.quantized.items():
            height, width = self.writer.schemes[key].block
            if self.writer.method == "fp8":
                if not (fp8.has_even_blocks(rows, height) and fp8.has_even_blocks(cols, width)):
                    return True
            elif height == 1 and cols % (width or 1):
                return True
        return False

    def _drops_joined_weights(self) -> bool:
        schemes = self._schemes(of_experts=True) or self._dense_schemes()
        keys = (key for key in self.plain if key.endswith(".weight"))
        is_fp8 = all(scheme.format == "fp8" for scheme in schemes)
        return not is_fp8 and bool(names.converted_keys(self.model, keys))

    def _can_be_dequantized(self) -> bool:
        """As it loads. It then knows one scheme for all the dense layers, and splits none."""
        return len(self._dense_schemes()) == 1 and not names.splits_weights(self.model)

    def _must_be_dequantized(self) -> bool:
        """Or else compressed-tensors does it later, for `nn.Linear` alone, and FP4 to bf16."""
        is_fp4 = any(scheme.format.endswith("fp4") for scheme in self.writer.schemes.values())
        if self.has_conv1d or (is_fp4 and self.model.dtype != torch.bfloat16):
            return True
        return self._has_packed_layers and _initializer_needs_weights(self.model, self.layers)


def _initializer_needs_weights(model: Any, layers: Collection[str]) -> bool:
    """transformers runs it on a model that it has loaded, whose packed layers have no `weight`."""
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                blank = type(model)(copy.deepcopy(model.config))
            for name, module in blank.named_modules():
                if name in layers and isinstance(module, nn.Linear):
                    del module.weight
            blank.initialize_weights()
        except Exception as error:  # A model that cannot be built so tells nothing.
            return isinstance(error, AttributeError) and "'weight'" in str(error)
    return False
