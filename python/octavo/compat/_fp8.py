"""The FP8 quantisers and dense matmul of TileOPs, FlagGems, DeepSeek and SGLang."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo._arguments import FLOATS, check_choice
from octavo._matmul import matmul
from octavo._quantize import QuantizedTensor, quantize


class FP8QuantKernel:
    """TileOPs' row quantiser. `config` and `tune` are accepted, but nothing needs tuning."""

    def __init__(
        self,
        batch: int,
        seq_len_kv: int,
        kv_group: int,
        index_dim: int,
        in_dtype: torch.dtype,
        config: dict[str, object] | None = None,
        tune: bool = False,
    ) -> None:
        check_choice("in_dtype", in_dtype, FLOATS)
        self._shape = (batch, seq_len_kv, kv_group, index_dim)
        self._dtype = in_dtype

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `(scales, codes)`, with one scale for each row along the last axis."""
        if x.shape != self._shape or x.dtype != self._dtype:
            raise ValueError(
                f"x: expected {self._dtype} {list(self._shape)}, got {x.dtype} {list(x.shape)}"
            )
        result = quantize(x, block=None)
        if x.shape[-1] == 0:  # Such rows have no blocks, yet each is owed a scale.
            return result.scales.new_ones(x.shape[:-1]), result.codes
        return result.scales.squeeze(-1), result.codes

    __call__ = forward


def act_quant(
    x: Tensor, block_size: int = 128, scale_fmt: str | None = None
) -> tuple[Tensor, Tensor]:
    """Returns `(codes, scales)`. `scale_fmt="ue8m0"` rounds the scales up to powers of two."""
    check_choice("scale_fmt", scale_fmt, (None, "ue8m0"))
    result = quantize(x, block_size, scale_format="fp32" if scale_fmt is None else "ue8m0")
    return result.codes, result.scales


act_quant_triton = act_quant


def w8a8_block_fp8_matmul(
    A: Tensor,
    B: Tensor,
    As: Tensor,
    Bs: Tensor,
    block_size: Sequence[int],
    output_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`A @ B.T`, where `B` has `block_size = [BN, BK]` and `A` has blocks of `1 x BK`."""
    weight = QuantizedTensor(B, Bs, block_size)
    return matmul(QuantizedTensor(A, As, weight.block[1]), weight, out_dtype=output_dtype)
