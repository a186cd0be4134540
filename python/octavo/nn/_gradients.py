"""Layers have no gradients. A backward pass that needs one must fail, and not leave a layer out."""

from typing import Any

import torch
from torch import Tensor


def refusing_gradients(result: Tensor, *inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return result
    for x in inputs:
        if x.requires_grad:
            result = result + _Zero.apply(x)
    return result


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.shape = x.shape
        return x.new_zeros(())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        refused: Tensor = _refuse(gradient)
        return refused.expand(context.shape)


# An operator, so that `torch.compile` can trace a backward pass that never runs.
@torch.library.custom_op("octavo::refuse_gradient", mutates_args=())
def _refuse(gradient: Tensor) -> Tensor:
    raise RuntimeError("Octavo's layers are for inference, and pass no gradient to their inputs")


_refuse.register_fake(lambda gradient: torch.empty_like(gradient))
