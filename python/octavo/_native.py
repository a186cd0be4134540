"""Loads the compiled operators."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import octavo
from octavo._fakes import FAKES


def _library() -> Path:
    # An editable install keeps the sources and the binary in different folders of the package.
    for folder in octavo.__path__:
        if (path := Path(folder) / "liboctavo_torch.so").exists():
            return path
    raise ImportError("Octavo's compiled library is missing; install the package with pip")


torch.ops.load_library(str(_library()))

ops = torch.ops.octavo


def _caller(operator: Callable[..., object]) -> Callable[..., Any]:
    def call(*arguments: object) -> object:
        try:
            return operator(*arguments)
        except RuntimeError as error:
            # Some PyTorch versions pass on a refused argument as ValueError, and others do not.
            if re.match(r"[\w.]+: expected ", str(error)):
                raise ValueError(str(error)) from None
            if "out of memory" in str(error):  # The stable ABI loses the error's type.
                raise torch.OutOfMemoryError(str(error)) from None
            raise

    return call


# Each format's place in C++'s table.
FORMATS = {name: index for index, name in enumerate(ops.formats().split())}

# Each overload is looked up once, as that costs a share of a call's few microseconds.
matmul = _caller(ops.matmul.default)
matmul_out = _caller(ops.matmul_out.default)
matmul_plans = _caller(ops.matmul_plans.default)
linear = _caller(ops.linear.default)
linear_out = _caller(ops.linear_out.default)
linear_plans = _caller(ops.linear_plans.default)
quantize = _caller(ops.quantize.default)
dequantize = _caller(ops.dequantize.default)
silu_mul_quantize = _caller(ops.silu_mul_quantize.default)
rms_norm_quantize = _caller(ops.rms_norm_quantize.default)
quantize_int8 = _caller(ops.quantize_int8.default)
silu_mul_quantize_int8 = _caller(ops.silu_mul_quantize_int8.default)
rms_norm_quantize_int8 = _caller(ops.rms_norm_quantize_int8.default)
grouped_matmul = _caller(ops.grouped_matmul.default)
grouped_matmul_out = _caller(ops.grouped_matmul_out.default)
explain_grouped_matmul = _caller(ops.explain_grouped_matmul.default)
moe = _caller(ops.moe.default)
moe_out = _caller(ops.moe_out.default)
moe_in_place = _caller(ops.moe_in_place.default)
explain_moe = _caller(ops.explain_moe.default)
check_moe = _caller(ops.check_moe.default)
four_bit_format = _caller(ops.four_bit_format.default)
records_shape = _caller(ops.records_shape.default)
repack = _caller(ops.repack.default)
unpack = _caller(ops.unpack.default)
prepare_padding = _caller(ops.prepare_padding.default)
indexer_score = _caller(ops.indexer_score.default)
indexer_select = _caller(ops.indexer_select.default)
indexer_store = _caller(ops.indexer_store.default)
indexer_gather = _caller(ops.indexer_gather.default)

_registrations = torch.library.Library("octavo", "FRAGMENT")
for _name, _fake in FAKES.items():
    torch.library.register_fake(f"octavo::{_name}", _fake, lib=_registrations)
    # By default a result would join the autograd graph, and keep an unquantised weight alive.
    _registrations.impl(_name, torch.library.fallthrough_kernel, "Autograd")
