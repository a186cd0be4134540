"""Runs one case: checks every contender's result, then times them all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

import octavo
from octavo._bench import contenders
from octavo._bench.cases import Case
from octavo._bench.operands import random_quantized, rotation
from octavo._bench.timing import Call, host_microseconds, race, rotation_length
from octavo._quantize import QuantizedTensor

ROW_TOLERANCE = 4e-3  # One rounding to bf16, and Hopper's 14-bit sums.
CHECKED_VALUES = 1 << 26  # Of a quantiser's input: the fp32 formula on all of it would be huge.


class WrongResultError(RuntimeError):
    """A contender's result is outside the tolerance."""


@dataclass
class Result:
    case: Case
    plan: str = ""
    octavo_us: float = 0
    live_us: dict[str, float] = field(default_factory=dict)
    recorded_us: dict[str, float] = field(default_factory=dict)
    """From another run. Where the case has an anchor, scaled by its time now over its time then."""
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def peers_us(self) -> dict[str, float]:
        return self.recorded_us | self.live_us

    @property
    def best_peer(self) -> str | None:
        return min(self.peers_us, key=self.peers_us.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        return min(self.peers_us.values()) / self.octavo_us if self.peers_us else None


def measure(case: Case, peers: Sequence[str], device: torch.device, use_recorded: bool) -> Result:
    result = Result(case)
    recorded = dict(case.recorded_us) if use_recorded else {}
    anchor_then = recorded.pop(contenders.ANCHOR, None)
    if case.n:
        entries = _matmul_entries(result, peers, device, anchored=anchor_then is not None)
    else:
        entries = _quantize_entries(result, peers, device)

    times = race(entries, device)
    result.octavo_us = times.pop("octavo")
    drift = times.pop(contenders.ANCHOR) / anchor_then if anchor_then else 1
    result.recorded_us = {peer: time * drift for peer, time in recorded.items()}
    for name, time in sorted(times.items(), key=lambda entry: entry[1]):
        result.live_us.setdefault(contenders.peer_of(name), time)
    return result


def measure_host_times(device: torch.device) -> dict[str, float]:
    """Microseconds of Python and C++ for one call, on a layer so small that the GPU keeps up."""
    x = torch.randn(16, 1024, dtype=torch.bfloat16, device=device)
    a, b = octavo.quantize(x), random_quantized(1024, 1024, (128, 128), device)
    calls: dict[str, Call] = {
        "quantize": partial(octavo.quantize, x),
        "matmul": partial(octavo.matmul, a, b),
        "linear": partial(octavo.linear, x, b),
        "torch.mm": partial(torch.mm, x, x.T),  # To show how fast this host is.
    }
    return {name: host_microseconds(call) for name, call in calls.items()}


def _admit(
    result: Result, entrants: Mapping[str, Callable[[], Sequence[Call]]]
) -> dict[str, Sequence[Call]]:
    """A peer that fails or is wrong sits the case out. If Octavo does, the benchmark stops."""
    entries = {}
    for name, prepare in entrants.items():
        try:
            entries[name] = prepare()
        except Exception as error:
            if name == "octavo":
                raise RuntimeError(f"{result.case.label}: {error}") from error
            reason = str(error).partition("\n")[0]
            result.failures[name] = f"{type(error).__name__}: {reason}"
    return entries


def _matmul_entries(
    result: Result, peers: Sequence[str], device: torch.device, anchored: bool
) -> dict[str, Sequence[Call]]:
    case = result.case
    a = random_quantized(case.m, case.k, (1, case.block), device)
    weights = rotation(random_quantized(case.n, case.k, (case.block, case.block), device))
    result.plan = octavo.explain_matmul(a, weights[0])
    expected = _values(a) @ _values(weights[0]).T

    def prepare(matmul: contenders.Matmul) -> Sequence[Call]:
        calls = [matmul(a, b) for b in weights]
        worst = ((calls[0]().float() - expected).norm(dim=1) / expected.norm(dim=1)).max()
        if not worst <= ROW_TOLERANCE:
            raise WrongResultError(f"a row is off by {worst:.1e}")
        return calls

    matmuls = contenders.matmuls(peers)
    entries = _admit(result, {name: partial(prepare, each) for name, each in matmuls.items()})
    if anchored:
        entries[contenders.ANCHOR] = [contenders.anchor(a, b) for b in weights]
        entries[contenders.ANCHOR][0]()  # cuBLAS cannot start up during graph capture.
    return entries


def _values(x: QuantizedTensor) -> Tensor:
    scales = x.scales.repeat_interleave(x.block[0], 0).repeat_interleave(x.block[1], 1)
    return x.codes.float() * scales[: x.shape[0], : x.shape[1]]


def _quantize_entries(
    result: Result, peers: Sequence[str], device: torch.device
) -> dict[str, Sequence[Call]]:
    case = result.case
    x = torch.randn(case.m, case.k, dtype=torch.bfloat16, device=device)
    inputs = [x.clone() for _ in range(rotation_length(2 * x.numel()))]
    rows = slice(-(CHECKED_VALUES // case.k), None)
    blocks = x[rows].float().unflatten(1, (-1, case.block))
    scales = blocks.abs().amax(2).clamp_min(1e-4) * (1 / 448)
    codes = (blocks / scales[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(1)

    def prepare(name: str, quantize: contenders.Quantizer) -> Sequence[Call]:
        got_codes, got_scales = quantize(x, case.block)
        steps = (got_codes[rows].view(torch.uint8).int() - codes.view(torch.uint8).int()).abs()
        allowed = 0 if name == "octavo" else 1  # Peers may divide approximately.
        if steps.max() > allowed or not torch.equal(got_scales[rows], scales):
            raise WrongResultError("codes or scales differ from the formula")
        return [partial(quantize, each, case.block) for each in inputs]

    quantizers = contenders.quantizers(peers)
    return _admit(result, {name: partial(prepare, name, each) for name, each in quantizers.items()})
