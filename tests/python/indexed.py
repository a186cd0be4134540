"""The indexer's operands, and its definition in plain PyTorch."""

import math

import torch

from octavo import indexer
from support import FP8


def codes(*shape, exact):
    """Exact ones are small integers, whose scores every back end must get to the bit."""
    values = torch.randint(-3, 4, shape) if exact else (torch.randn(shape) * 160).clamp(-448, 448)
    return values.float().to(FP8)


def scales(*shape, exact):
    return torch.exp2(torch.randint(-2, 2, shape).float()) if exact else torch.rand(shape) + 0.5


def weights(*shape, exact):
    return torch.randint(-4, 5, shape).float() if exact else torch.randn(shape)


def formula(q, keys, key_scales, head_weights):
    return head_weights.double() @ (q.double() @ keys.double().T).relu() * key_scales.double()


def pages_of(keys, key_scales, page_keys):
    count = len(keys) // page_keys
    parts = [each.view(torch.uint8).view(count, -1) for each in (keys, key_scales)]
    return torch.cat(parts, 1).view(count, page_keys, 1, -1)


def best(scores, k):
    order = scores.nan_to_num(-math.inf, math.inf, -math.inf).sort(descending=True, stable=True)
    chosen = order.indices[:k].sort().values.int()
    return torch.nn.functional.pad(chosen, (0, k - len(chosen)), value=-1)


class Rows:
    """Its tensors stay on the CPU, and each call takes copies to the device."""

    def arguments(self, device):
        def moved(each):
            return tuple(map(moved, each)) if isinstance(each, tuple) else each.to(device)

        return moved(self.operands())

    def scores(self, device, **options):
        return self.score_call(*self.arguments(device), **options).cpu()

    def select(self, device, k, **options):
        return self.select_call(*self.arguments(device), k, **options).cpu()

    def expected_scores(self, columns, outside=-math.inf):
        rows = self.expected()
        want = torch.full((len(rows), columns), outside, dtype=torch.float64)
        for row, own in zip(want, rows, strict=True):
            row[: len(own)] = own[:columns]
        return want

    def expected_best(self, k, max_length=None):
        return torch.stack([best(row[:max_length], k) for row in self.expected()])


class Ragged(Rows):
    score_call, select_call = staticmethod(indexer.scores), staticmethod(indexer.select)

    def __init__(self, ranges, count=None, heads=64, width=128, exact=True):
        self.starts, self.ends = torch.tensor(ranges, dtype=torch.int32).view(-1, 2).T
        count = int(self.ends.max()) if count is None else count
        self.q = codes(len(ranges), heads, width, exact=exact)
        self.weights = weights(len(ranges), heads, exact=exact)
        self.keys, self.scales = codes(count, width, exact=exact), scales(count, exact=exact)

    def operands(self):
        return self.q, (self.keys, self.scales), self.weights, self.starts, self.ends

    def expected(self):
        spans = map(slice, self.starts.clamp(min=0).tolist(), self.ends.clamp(min=0).tolist())
        return [
            formula(q, self.keys[span], self.scales[span], own)
            for q, own, span in zip(self.q, self.weights, spans, strict=True)
        ]


class Paged(Rows):
    """Pages are shuffled. All that no request holds is NaN, and unused entries are wild."""

    score_call, select_call = staticmethod(indexer.scores_paged), staticmethod(indexer.select_paged)

    def __init__(self, contexts, tokens=1, heads=64, width=128, page_keys=64, exact=True):
        self.q = codes(len(contexts), tokens, heads, width, exact=exact)
        self.weights = weights(len(contexts) * tokens, heads, exact=exact)
        self.lengths = (torch.tensor(contexts)[:, None] + torch.arange(1 - tokens, 1)).int()
        needs = [math.ceil(context / page_keys) for context in contexts]
        order = torch.randperm(sum(needs) + 1, dtype=torch.int32)
        self.table = torch.full((len(contexts), max(needs) + 1), 2**30, dtype=torch.int32)
        keys = torch.full((len(order) * page_keys, width), math.nan).to(FP8)
        key_scales = torch.full((len(keys),), math.nan)
        self.requests = []
        for entries, pages, context in zip(
            self.table, order[:-1].split(needs), contexts, strict=True
        ):
            entries[: len(pages)] = pages
            slots = (pages[:, None] * page_keys + torch.arange(page_keys)).flatten()[:context]
            own = codes(context, width, exact=exact), scales(context, exact=exact)
            keys.view(torch.uint8)[slots], key_scales[slots] = own[0].view(torch.uint8), own[1]
            self.requests.append(own)
        self.cache = pages_of(keys, key_scales, page_keys)

    def operands(self):
        return self.q, self.cache, self.weights, self.lengths, self.table

    def as_ragged(self):
        """Of its one request."""
        [(keys, key_scales)] = self.requests
        rows = Ragged([(0, end) for end in self.lengths[0].tolist()])
        rows.q, rows.weights, rows.keys, rows.scales = self.q[0], self.weights, keys, key_scales
        return rows

    def expected(self):
        tokens = self.q.shape[1]
        lengths = self.lengths.clamp(min=0).flatten().tolist()
        return [
            formula(q, *(each[:length] for each in self.requests[row // tokens]), self.weights[row])
            for row, (q, length) in enumerate(zip(self.q.flatten(0, 1), lengths, strict=True))
        ]


def with_scores(values, ends=None):
    """Rows that have these scores, which may be any fp32 numbers. By default one has them all."""
    ends = ends or [len(values)]
    rows = Ragged([(0, end) for end in ends], len(values), heads=1, width=16)
    rows.q = torch.eye(1, 16).repeat(len(ends), 1, 1).to(FP8)
    rows.weights = torch.ones(len(ends), 1)
    rows.keys, rows.scales = rows.q[0].repeat(len(values), 1), values.float()
    return rows
