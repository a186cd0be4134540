"""The contiguous layouts, in which padding follows each expert's rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo import _native
from octavo._arguments import check_tensors, claim
from octavo.compat.deep_gemm._settings import BLOCK, settings


class Layout(NamedTuple):
    indices: Tensor
    has_ends: bool  # Of each expert. Otherwise there is an expert for each row.
    experts: int
    d: Tensor

    def prepare(self, clears: bool = False) -> Tensor:
        """Checks it, and zeroes the padding of `d` on request. Ends give starts and counts."""
        check_tensors(grouped_layout=self.indices)
        claim("d", self.d)
        alignment = settings.alignment if self.has_ends else 0
        spans: Tensor = _native.prepare_padding(
            self.indices, self.experts, alignment, self.d, clears
        )
        return spans

    def groups(self) -> dict[str, Any]:
        """As `grouped_matmul` takes them."""
        spans = self.prepare()
        if not self.has_ends and settings.alignment % BLOCK == 0:
            return {"row_ids": self.indices}
        starts, counts = spans if self.has_ends else self._runs()
        return {"starts": starts, "counts": counts}

    def _runs(self) -> tuple[Tensor, Tensor]:
        """`row_ids` cannot start between multiples of 128. Here each expert must have one run."""
        ids = self.indices
        places = (ids.long() + 1).clamp(0, self.experts + 1)  # Padding and wild ids go to the ends.
        rows = torch.arange(ids.numel(), device=ids.device)
        blank = rows.new_zeros(self.experts + 2)
        starts = blank.scatter_reduce(0, places, rows, "amin", include_self=False)[1:-1]
        counts = blank.scatter_add(0, places, torch.ones_like(rows))[1:-1]
        is_readable = ids.is_cpu and not torch.compiler.is_compiling()
        if is_readable and (ids.unique_consecutive() >= 0).sum() != counts.count_nonzero():
            raise ValueError("grouped_layout: expected at most one run of rows for each expert")
        return starts, counts
