"""Humming as a live peer for 4-bit weights. It compiles a kernel for each layer and tile."""

import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, TypeAlias

import torch
from torch import Tensor

from octavo._bench.contenders import Product
from octavo._bench.operands import quantized_inputs
from octavo._bench.schemes import Scheme
from octavo._bench.shapes import Shape
from octavo._bench.stored import random_stored
from octavo._bench.timing import rotation_length
from octavo._formats.words import packed_nibbles

Layer: TypeAlias = Any  # Its `HummingLayer`.

TOLERANCE = 2e-2  # It adds the parts of a split sum in bf16.

# Its own names for the formats.
_INPUTS = {"none": "bfloat16", "fp8": "float8e4m3", "int8": "int8"}
_WEIGHTS = {
    "int4": {"dtype": "uint4"},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}


def products(x: Tensor, n: int, scheme: Scheme) -> list[Product]:
    """One for each copy of `random_stored`. The inputs are quantised beforehand, if at all."""
    layer, copies = _rotation(scheme, n, x.shape[1], x.device)
    a = None if scheme.inputs == "none" else quantized_inputs(x, scheme)
    multiply = partial(
        import_module("humming.forward").humming_forward,
        layer.humming_config,
        x if a is None else a.codes,
        input_scale=None if a is None else a.scales,
        tuning_config=_tile(layer, len(x)),
    )
    return [partial(multiply, **each) for each in copies]


def compile_ahead(problems: Iterable[tuple[Scheme, Shape]], device: torch.device) -> None:
    """Fills its cache of kernels on every core. What fails here is reported by its case."""

    def prepare(scheme: Scheme, m: int, n: int, k: int) -> None:
        layer = _layer(scheme, n, k, device)
        kernel = import_module("humming.kernel.humming").HummingKernel
        kernel.prepare_kernels(layer.humming_config.to_str(), None, _tile(layer, m), device)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        # Threads that import a package together can see it half done.
        if pool.submit(import_module, "humming.layer").exception() is None:
            for scheme, shape in dict.fromkeys(problems):
                pool.submit(prepare, scheme, *shape)


def _tile(layer: Layer, m: int) -> str:
    """Given none, it would compile the kernels of every row count."""
    choose = import_module("humming.tune").get_heuristics_config
    tile = choose(layer.humming_config, shape_m=m, gemm_type="dense")
    return json.dumps({**tile, "use_pdl": True})


@lru_cache(maxsize=2)
def _rotation(
    scheme: Scheme, n: int, k: int, device: torch.device
) -> tuple[Layer, list[dict[str, Tensor]]]:
    layer = _layer(scheme, n, k, device)
    tensors = layer.state_dict()  # The codes, scales and zeros, and the locks of its split sums.
    copies = rotation_length(sum(each.nbytes for each in tensors.values()))
    return layer, [{name: each.clone() for name, each in tensors.items()} for _ in range(copies)]


def _layer(scheme: Scheme, n: int, k: int, device: torch.device) -> Layer:
    groups = {"group_size": scheme.block_cols, "has_zero_point": scheme.has_zeros}
    layer = import_module("humming.layer").HummingLayer(
        shape_n=n,
        shape_k=k,
        weight_config=_WEIGHTS[scheme.weights] | groups,
        input_config={"dtype": _INPUTS[scheme.inputs]},
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        torch_dtype=torch.bfloat16,
    )
    layer.to_empty(device=device).locks.zero_()
    stored = random_stored(scheme, n, k, device)
    tensors = {"weight": stored.codes.view(torch.int32), "weight_scale": stored.scales}
    if stored.zeros is not None:  # A word holds those of eight channels.
        tensors["zero_point"] = packed_nibbles(stored.zeros.mT).mT
    if stored.global_scale is not None:
        tensors["weight_scale_2"] = stored.global_scale
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer
