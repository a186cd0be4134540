"""Runs many plans, and reports all that fail. Only this file reads a plan's description."""

import math
import re

import torch

from support import GuardedOutput

# Between them these reach every kernel, as test_plans.py checks. Each is M, N, K and a cap on SMs.
AWKWARD_SHAPES = [
    (5, 72, 3088, 0),  # Every split, laps of the ring, and a short end of K.
    (130, 200, 3072, 0),  # Large tiles split K.
    (1, 64, 128, 0),  # Buffers that end at once.
    (70, 131, 400, 0),  # An output that TMA cannot write.
    (264, 392, 656, 2),  # Many tiles a block, and odd tiles in pairs.
    (27, 136, 1040, 0),  # Tiles of a few tokens, the last of them part empty.
]


def splits(description):
    return int(re.search(r"splits?=(\d+)", description)[1])


def blocks(description):
    return int(re.search(r"blocks=(\d+)", description)[1])


def tile(description):
    """Its tokens and its channels."""
    return tuple(map(int, re.search(r"tile=(\d+)x(\d+)", description).groups()))


def is_sliced(description):
    return "sliced" in description


def quantizes(description):
    return "quantizing" in description


def extremes(plans):
    """Of the plans that differ only in their counts, the first, the middle one and the last."""
    alike = {}
    for plan in plans:
        alike.setdefault(re.sub(r"=\d+\b", "", plan.description), []).append(plan)
    picks = (each[index] for each in alike.values() for index in (0, len(each) // 2, -1))
    return list(dict.fromkeys(picks))


def assert_no_complaints(plans, complaint_of):
    assert plans, "no plan is on offer"
    failures = []
    for plan in plans:
        try:
            if complaint := complaint_of(plan):
                failures.append(f"{plan.description}\n    {complaint}")
        except RuntimeError as error:
            failures.append(f"{plan.description}\n    {str(error).splitlines()[0]}")
            if not _device_works():
                failures[-1] += "\n    That fault ended the CUDA context, so no later plan ran."
                break
    if failures:
        raise AssertionError("\n".join([f"{len(failures)} of {len(plans)} plans fail:", *failures]))


def _device_works():
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def assert_plans_are_right(case, plans, dtype=torch.float32, *, guarded=False):
    """An output starts as NaN. Without guards it is an allocation of its own, for a sanitiser."""
    judge, m, n = case.judge(dtype), case.a.shape[0], case.b.shape[0]
    guard = GuardedOutput(m, n, dtype, case.b.device, gap=8) if guarded else None
    out = guard.view if guarded else torch.empty(m, n, dtype=dtype, device=case.b.device)

    def complaint_of(plan):
        reads_early = case.row.is_quantized and plan.description.startswith("sm90")
        for constant in {False, reads_early}:
            plan.run(case.a, case.b, out.fill_(math.nan), case.bias, constant_weights=constant)
            if complaint := judge(out):
                return complaint + (" (with constant_weights)" if constant else "")
        if guarded and guard.repair():
            return "it wrote outside its output"
        return None

    assert_no_complaints(plans, complaint_of)
