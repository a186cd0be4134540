"""Bad input to the grouped matmul, the fused quantisers and the layer names its argument."""

import math
from dataclasses import replace

import pytest
import torch

import octavo
from experts import Grouped, Layer
from support import FP8, integers, rows_of

GROUPED_FAULTS = {
    "groups: expected counts, .* got none of them": lambda c: {"counts": None, "starts": None},
    "groups: .* got starts$": lambda c: {"counts": None},
    "groups: .* got counts and starts and offsets": lambda c: {"offsets": c["counts"]},
    r"a: expected shape \[2, capacity, K\] with counts alone": lambda c: {"starts": None},
    "counts: expected one for each of 2 experts, got 1": lambda c: {"counts": c["counts"][:1]},
    "starts: expected one for each of 2 experts, got 1": lambda c: {"starts": c["starts"][:1]},
    "counts: expected int32 or int64, got Float": lambda c: {"counts": c["counts"].float()},
    "starts: expected int32 or int64, got Short": lambda c: {"starts": c["starts"].short()},
    r"counts: expected 1 axes, got shape \[1, 2\]": lambda c: {"counts": c["counts"][None]},
    "counts: expected a tensor on .* like a.codes": lambda c: {"counts": c["counts"].to("meta")},
    "offsets: expected one for each of 2 experts, or one more, got 4": lambda c: {
        "counts": None,
        "starts": None,
        "offsets": c["counts"].repeat(2),
    },
    "row_ids: expected one for each of 11 rows, got 2": lambda c: {
        "counts": None,
        "starts": None,
        "row_ids": c["counts"],
    },
    r"b: expected 3 axes, got shape \[64, 256\]": lambda c: {"b": rows_of(c["b"], 0)},
    r"b\.scales: expected shape \[2, 1, 2\], got \[2, 2, 1\]": lambda c: {
        "b": replace(c["b"], scales=c["b"].scales.mT)
    },
    r"b\.codes: expected float8_e4m3fn, got Half": lambda c: {
        "b": replace(c["b"], codes=c["b"].codes.half())
    },
    r"b: expected shape \[N, 256\] to match": lambda c: {
        "b": replace(c["b"], codes=c["b"].codes[..., :200])
    },
    "b: expected at most 16384 experts, got 16385": lambda c: {
        "b": replace(
            c["b"], **{n: getattr(c["b"], n)[:1].expand(16385, -1, -1) for n in ("codes", "scales")}
        )
    },
    r"a\.block: expected a width of 128 like b's": lambda c: {
        "a": integers(11, 256, (1, 64), c["out"].device)
    },
    r"a\.block: expected a height of 1, got 4": lambda c: {
        "a": integers(11, 256, (4, 128), c["out"].device)
    },
    r"out: expected shape \[11, 64\], got \[11, 63\]": lambda c: {"out": c["out"][:, :63]},
    r"out: .* overlaps a\.codes": lambda c: {"a": replace(c["a"], codes=c["out"].view(FP8))},
    r"out: .* overlaps b\.scales": lambda c: {"b": replace(c["b"], scales=c["out"][:2, None, :2])},
    "out: .* overlaps counts": lambda c: {"counts": c["out"].view(torch.int32)[3, :2]},
    "max_sms: expected a positive count": lambda c: {"max_sms": -1},
    "a: expected bf16, fp16 or fp32, got Float8": lambda c: {"a": c["a"].codes},
    r"b: expected shape \[N, 64\] to match": lambda c: {"a": torch.zeros_like(c["out"])},
    "out: .* overlaps a$": lambda c: {"a": c["out"].view(-1)[:256].expand(11, -1)},
    r"a\.codes: expected int8 for int8 weights, got fp8": lambda c: {
        "b": octavo.quantize_weight(c["b"].codes.float(), "int8")
    },
    r"b\.packed: expected 3 axes": lambda c: {"b": octavo.quantize_int4(c["b"].codes[0].float())},
    r"a\.codes: expected fp8 for fp8 weights, got int8": lambda c: {
        "a": octavo.quantize_int8(c["out"].new_ones(11, 256))
    },
    r"a\.sums: expected each row's sum": lambda c: {
        "a": octavo.quantize_int8(c["out"].new_ones(11, 256)),
        "b": octavo.quantize_int4(c["b"].codes.float(), None),
    },
}


@pytest.mark.parametrize("complaint", GROUPED_FAULTS)
def test_grouped_matmul(device, complaint):
    case = Grouped([3, 4], 64, 256, device)
    out = torch.full((11, 64), math.nan, device=device)
    call = {"a": case.a, "b": case.b, "out": out, **case.groups}
    with pytest.raises(ValueError, match=complaint):
        octavo.grouped_matmul(**call | GROUPED_FAULTS[complaint](call))
    assert out.isnan().all()


MOE_FAULTS = {
    "x: expected bf16, fp16 or fp32, got Double": lambda c: {"x": c["x"].double()},
    r"gate_up: expected shape \[N, 200\] to match": lambda c: {"x": c["x"][:, :200], "out": None},
    r"expert_ids: expected shape \[4, 3\], got \[3, 3\]": lambda c: {
        "expert_ids": c["expert_ids"][1:]
    },
    "expert_ids: expected int32 or int64, got Float": lambda c: {"expert_ids": c["expert_weights"]},
    r"expert_weights: expected shape \[4, 3\], got \[4, 2\]": lambda c: {
        "expert_weights": c["expert_weights"][:, 1:]
    },
    "expert_weights: expected bf16, fp16 or fp32, got Long": lambda c: {
        "expert_weights": c["expert_ids"]
    },
    "gate_up: expected an even number of rows, got 255": lambda c: {
        "gate_up": replace(c["gate_up"], codes=c["gate_up"].codes[:, 1:])
    },
    r"down: expected shape \[256, 128\], got \[256, 256\]": lambda c: {"down": c["gate_up"]},
    "down: expected 5 experts like gate_up, got 4": lambda c: {
        "down": rows_of(c["down"], slice(4))
    },
    "down.codes: expected a tensor on": lambda c: {"down": c["down"].to("meta")},
    "limit: expected a positive value, got 0": lambda c: {"limit": 0.0},
    "first_expert: expected 0 or more, got -1": lambda c: {"first_expert": -1},
    "input_format: expected 'none' or 'fp8' or 'int8', got 'bf16'": lambda c: {
        "input_format": "bf16"
    },
    r"down: expected 3 axes, got shape \[256, 128\]": lambda c: {
        "down": octavo.quantize_weight(c["down"].codes[0].float(), "int8")
    },
    r"down: expected shape \[256, 256\], got \[256, 128\]": lambda c: {
        "gate": octavo.Gate(layout="ungated")
    },
    r"gate\.alpha: expected a finite value": lambda c: {"gate": octavo.Gate(alpha=math.inf)},
    r"gate\.up_offset: expected a finite": lambda c: {"gate": octavo.Gate(up_offset=math.nan)},
    r"gate\.up_cap: expected a positive value": lambda c: {"gate": octavo.Gate(up_cap=-1.0)},
    r"gate_up_bias: expected shape \[5, 256\], got \[4, 256\]": lambda c: {"gate_up_bias": c["x"]},
    "down_bias: expected 2 axes": lambda c: {"down_bias": c["x"][0]},
    "down_bias: expected bf16, fp16 or fp32, got Long": lambda c: {"down_bias": c["expert_ids"]},
    "down_bias: expected a tensor on": lambda c: {"down_bias": c["x"].to("meta")},
    "expert_map: expected int32 or int64": lambda c: {"expert_map": c["x"][0]},
    "expert_map: expected 1 axes": lambda c: {"expert_map": c["expert_ids"]},
    "expert_map: expected one row that is not empty": lambda c: {
        "expert_map": c["expert_ids"][0, :0]
    },
    "first_expert: expected 0 beside an expert_map, got 1": lambda c: {
        "expert_map": c["expert_ids"][0],
        "first_expert": 1,
    },
    "scale: expected a finite value, got nan": lambda c: {"scale": math.nan},
    r"x\.scales: expected shape \[4, 2\]": lambda c: {
        "x": replace(octavo.quantize(c["x"]), scales=c["expert_weights"])
    },
    r"out: expected shape \[4, 3, 256\], got \[4, 256\]": lambda c: {"combine": False},
    "out: expected torch.float16 as out_dtype asks": lambda c: {"out_dtype": torch.float16},
    "out: expected a tensor on": lambda c: {"out": c["out"].to("meta")},
    "out: .* overlaps x": lambda c: {"x": c["out"].view(torch.bfloat16)[:, :256]},
    "out: .* overlaps expert_weights": lambda c: {"expert_weights": c["out"][:, :3]},
    "out: .* overlaps down_bias": lambda c: {"down_bias": c["out"][0].expand(5, -1)},
    "out: .* overlaps expert_map": lambda c: {"expert_map": c["out"][0].view(torch.int32)},
}


@pytest.mark.parametrize("complaint", MOE_FAULTS)
def test_moe(device, complaint):
    layer = Layer(4, device)
    call = {"x": layer.x, "expert_ids": layer.ids, "expert_weights": layer.weights}
    call |= {"gate_up": layer.gate_up, "down": layer.down}
    call["out"] = torch.full((4, 256), math.nan, device=device)
    with pytest.raises(ValueError, match=complaint):
        octavo.moe(**call | MOE_FAULTS[complaint](call))
    assert call["out"].isnan().all()


def test_moes_arguments_of_the_wrong_kind():
    layer = Layer(4, "cpu")
    with pytest.raises(TypeError, match=r"gate: expected an octavo\.Gate, got str"):
        layer.run(gate="silu")
    with pytest.raises(TypeError, match="expert_map: expected a tensor or None, got list"):
        layer.run(expert_map=[0, 1])
    with pytest.raises(ValueError, match=r"function: expected 'silu' or .* got 'gelu'"):
        octavo.Gate("gelu")
    with pytest.raises(ValueError, match=r"layout: expected 'halves' or .* got None"):
        octavo.Gate(layout=None)


SILU_FAULTS = {
    "gate_up: expected an even width, got 255": lambda x: {"gate_up": x[..., 1:]},
    "gate_up: expected 3 axes": lambda x: {"gate_up": x[0], "counts": x[:, 0, 0].int()},
    r"counts: expected shape \[2\], got \[3\]": lambda x: {"counts": x[0, :, 0].int()},
    "counts: expected int32 or int64": lambda x: {"counts": x[:, 0, 0]},
    "counts: expected 0 to 3 rows, but expert 0 has 4": lambda x: {"counts": x[:, 0, 0].int() + 3},
    "limit: expected a positive value, got nan": lambda x: {"limit": math.nan},
    r"block: expected a width, got \(2, 128\)": lambda x: {"block": (2, 128)},
    "floor: expected a finite value": lambda x: {"floor": 0.0},
}


@pytest.mark.parametrize("complaint", SILU_FAULTS)
def test_silu_mul(device, complaint, monkeypatch):
    monkeypatch.setenv("OCTAVO_CHECK_GROUPS", "1")
    x = torch.ones(2, 3, 256, device=device)
    with pytest.raises(ValueError, match=complaint):
        octavo.silu_mul_quantize(**{"gate_up": x} | SILU_FAULTS[complaint](x))


NORM_FAULTS = {
    r"weight: expected shape \[128\], got \[127\]": lambda c: {"weight": c["weight"][1:]},
    r"residual: expected shape \[3, 128\], got \[2, 128\]": lambda c: {
        "residual": c["residual"][1:]
    },
    "residual: expected fp16, got fp32": lambda c: {"x": c["x"].half()},
    "residual: .* overlaps x": lambda c: {"x": c["residual"]},
    "residual: .* overlaps weight": lambda c: {"weight": c["residual"][2]},
    "residual: expected a tensor that needs no gradient": lambda c: {
        "residual": c["x"].clone().requires_grad_()
    },
    "epsilon: expected a finite value of at least 0, got -1": lambda c: {"epsilon": -1.0},
    "floor: expected a finite value": lambda c: {"floor": math.inf},
}


@pytest.mark.parametrize("complaint", NORM_FAULTS)
def test_rms_norm(device, complaint):
    x, residual = torch.ones(2, 3, 128, device=device)
    call = {"x": x, "weight": x[0].clone(), "residual": residual}
    with pytest.raises(ValueError, match=complaint):
        octavo.rms_norm_quantize(**call | NORM_FAULTS[complaint](call))
    assert (residual == 1).all()


def test_a_list_is_not_a_tensor():
    case = Grouped([3, 4], 64, 256, "cpu")
    with pytest.raises(TypeError, match="offsets: expected a tensor, got list"):
        octavo.grouped_matmul(case.a, case.b, offsets=[3, 7])
    with pytest.raises(TypeError, match=r"a: expected a QuantizedTensor, .* or a tensor, got list"):
        octavo.grouped_matmul([1.0], case.b, **case.groups)
