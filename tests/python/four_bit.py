"""A W4A8 product, for the tests of what only that format has."""

import torch

from cases import Case
from formats import QServe, Row


class Product(Case):
    def __init__(self, m, n, k, device, *, per_channel=False, bias=False):
        row, half = Row(QServe(has_zeros=per_channel), torch.int8), torch.float16
        super().__init__(row, m, n, k, device, bias=half if bias else None, scale_dtype=half)

    def expected(self, dtype=None):
        exact = super().expected()
        return exact if dtype is None else exact.float().to(dtype)
