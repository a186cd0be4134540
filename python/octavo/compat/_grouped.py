"""SGLang's expert-specialised grouped matmul."""

import torch
from torch import Tensor

from octavo._arguments import FLOATS, check_tensor, check_tensors
from octavo._grouped import grouped_matmul
from octavo._quantize import QuantizedTensor


def es_fp8_blockwise_scaled_grouped_mm(
    output: Tensor,
    a: Tensor,
    b: Tensor,
    scales_a: Tensor,
    scales_b: Tensor,
    stride_a: Tensor,
    stride_b: Tensor,
    stride_d: Tensor,
    problem_sizes: Tensor,
    expert_offsets: Tensor,
    workspace: Tensor,
) -> None:
    """Expert `e` multiplies `problem_sizes[e, 0]` rows of `a`, from `expert_offsets[e]` on.

    `b` and `scales_b` are both `[E, K, N]` views or both `[E, N, K]`, with blocks of 128. The
    strides, N and K are taken from the tensors themselves, and `workspace` is left alone.
    """
    check_tensors(
        output=output, a=a, b=b, scales_a=scales_a, scales_b=scales_b,
        problem_sizes=problem_sizes, expert_offsets=expert_offsets,
    )  # fmt: skip
    for name, tensor, axes in (("output", output, 2), ("a", a, 2), ("b", b, 3)):
        if tensor.dim() != axes:
            raise ValueError(f"{name}: expected {axes} axes, got shape {list(tensor.shape)}")
    (m, k), experts = a.shape, b.shape[0]
    if k not in b.shape[1:]:
        raise ValueError(f"b: expected an axis of K = {k} like a's, got shape {list(b.shape)}")
    k_first = _has_k_first(b, k)
    n = b.shape[2 if k_first else 1]
    blocks = [(n + 127) // 128, (k + 127) // 128]
    check_tensor("output", output, [m, n], FLOATS)
    check_tensor("scales_a", scales_a, [m, blocks[1]], (torch.float32,))
    check_tensor(
        "scales_b", scales_b, [experts, *(blocks[::-1] if k_first else blocks)], (torch.float32,)
    )
    check_tensor("problem_sizes", problem_sizes, [experts, 3], (torch.int32, torch.int64))
    check_tensor("expert_offsets", expert_offsets, [experts], (torch.int32, torch.int64))
    if problem_sizes.is_cpu and not torch.compiler.is_compiling():
        _check_sizes(problem_sizes, n, k)
    if k_first:
        b, scales_b = b.mT, scales_b.mT
    grouped_matmul(
        QuantizedTensor(a, scales_a, 128),
        QuantizedTensor(b, scales_b, (128, 128)),
        counts=problem_sizes[:, 0],
        starts=expert_offsets,
        out=output,
    )


def _check_sizes(problem_sizes: Tensor, n: int, k: int) -> None:
    for expert, (rows, *sizes) in enumerate(problem_sizes.tolist()):
        if rows and sizes != [n, k]:
            raise ValueError(
                f"problem_sizes: expected N and K of {[n, k]} like b's, "
                f"but expert {expert} has {sizes}"
            )


def _has_k_first(b: Tensor, k: int) -> bool:
    if b.shape[1] != b.shape[2]:
        return b.shape[1] == k
    return b.stride(1) < b.stride(2)  # Where N equals K, K is the axis that lies along memory.
