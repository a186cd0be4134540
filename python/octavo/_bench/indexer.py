"""Prepares and checks the indexer's cases. DeepGEMM races live for the scores."""

import importlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo import indexer
from octavo._bench.cases import IndexerCase
from octavo._bench.operands import random_quantized
from octavo._bench.result import (
    ROW_TOLERANCE,
    Entries,
    Result,
    WrongResultError,
    admit,
    check_rows,
    sample_rows,
)
from octavo._bench.timing import Call, rotation_length
from octavo.compat import deep_gemm

PAGE_KEYS = 64
CHECKED_ROWS = 4
_SPREADS: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": torch.randn_like,
    "equal": torch.ones_like,
    "crowded": lambda positions: 1 + torch.rand_like(positions) / 10_000,
    "rising": lambda positions: positions,
}


class _Batch:
    """Paged keys are scattered, and rotate to stay cold. Ragged ones were just gathered."""

    def __init__(self, case: IndexerCase, device: torch.device) -> None:
        self.case, rows = case, case.requests * case.tokens
        q = random_quantized(rows * case.heads, case.width, (1, case.width), device).codes
        self.q = q.view(case.requests, case.tokens, case.heads, case.width)
        self.weights = torch.randn(rows, case.heads, device=device)
        ends = torch.arange(case.keys - case.tokens, case.keys, dtype=torch.int32, device=device)
        self.ends = (ends + 1).repeat(case.requests, 1)

        self.keys = random_quantized(case.requests * case.keys, case.width, (1, case.width), device)
        if case.spread:
            self._spread_scores(device)
        if not case.is_paged:
            pair = self.keys.codes, self.keys.scales[:, 0]
            starts = torch.zeros_like(ends)
            self.arguments: list[tuple[Any, ...]] = [
                (self.q[0], pair, self.weights, starts, self.ends[0])
            ]
            return
        count = case.requests * case.keys // PAGE_KEYS
        parts = self.keys.codes, self.keys.scales
        pages = torch.cat([part.view(torch.uint8).view(count, -1) for part in parts], 1)
        copies = rotation_length(pages.numel())
        tables = torch.randperm(copies * count, dtype=torch.int32, device=device)
        cache = pages[tables.argsort() % count].view(-1, PAGE_KEYS, 1, case.width + 4)
        self.arguments = [
            (self.q, cache, self.weights, self.ends, table)
            for table in tables.view(copies, case.requests, -1)
        ]

    def _spread_scores(self, device: torch.device) -> None:
        codes, scales = self.keys.codes, self.keys.scales
        positions = torch.arange(len(codes), device=device) % self.case.keys
        codes.copy_(codes[0].clone())
        scales[:, 0] = _SPREADS[self.case.spread](positions.float())
        self.weights.abs_()

    def expected(self) -> dict[int, Tensor]:
        """Some rows' scores."""
        rows = range(len(self.weights))[sample_rows(len(self.weights), CHECKED_ROWS)]
        return {row: self._scores(row) for row in rows}

    def _scores(self, row: int) -> Tensor:
        request, token = divmod(row, self.case.tokens)
        own = slice(first := request * self.case.keys, first + int(self.ends[request, token]))
        products = self.q[request, token].float() @ self.keys.codes[own].float().T
        return self.weights[row] @ products.relu() * self.keys.scales[own, 0]


def entries(
    case: IndexerCase, result: Result, peers: Sequence[str], device: torch.device
) -> Entries:
    batch = _Batch(case, device)
    if case.selected:
        return admit(result, {"octavo": partial(_selections, batch)})
    entrants: dict[str, Callable[[], Sequence[Call]]] = {
        "octavo": partial(_scorings, batch, deep_gemm, True)
    }
    if "deepgemm" in peers:
        peer = importlib.import_module("deep_gemm")
        entrants["deepgemm"] = partial(_scorings, batch, peer, False)
        entrants["deepgemm+pdl"] = partial(_scorings, batch, peer, True)
    return admit(result, entrants)


def _scorings(batch: _Batch, library: Any, overlaps: bool) -> Sequence[Call]:
    """The metadata is made once for all of a model's layers, and so is not timed."""
    case = batch.case
    rest: list[object] = []
    if case.is_paged:
        sms = library.get_num_sms()
        rest.append(library.get_paged_mqa_logits_metadata(batch.ends, PAGE_KEYS, sms))
    name = "paged_mqa_logits" if case.is_paged else "mqa_logits"
    # The older call can leave key `j` in column `j`, which is faster. DeepGEMM 2.9 has dropped it.
    older = getattr(library, f"fp8_{name}", None)

    def call(q: Tensor, *others: object) -> Any:
        library.set_pdl(overlaps)
        if older is None:
            return getattr(library, f"fp8_fp4_{name}")((q, None), *others, *rest, case.keys)
        return older(q, *others, *rest, *([case.keys] if case.is_paged else []), clean_logits=False)

    got = call(*batch.arguments[0])
    for row, expected in batch.expected().items():
        check_rows(got[row, None, : len(expected)], expected[None])
    return [partial(call, *each) for each in batch.arguments]


def _selections(batch: _Batch) -> Sequence[Call]:
    select: Callable[..., Tensor] = indexer.select_paged if batch.case.is_paged else indexer.select
    calls = [partial(select, *each, k=batch.case.selected) for each in batch.arguments]
    got = calls[0]()
    for row, expected in batch.expected().items():
        chosen = got[row][got[row] >= 0].unique()
        best_left = expected.index_fill(0, chosen.long(), -math.inf).max()
        slack = ROW_TOLERANCE * expected.square().mean().sqrt()
        if len(chosen) != min(len(expected), batch.case.selected) or not (
            expected[chosen].min() >= best_left - slack
        ):
            raise WrongResultError(f"row {row} does not have its best keys")
    return calls
