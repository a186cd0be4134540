"""Bad input gets an error that names the argument, and nothing is written."""

import contextlib
import ctypes
import math
from dataclasses import replace

import pytest
import torch

import octavo
from cases import Case, map_tensors
from formats import KINDS, over
from support import FP8, integers, operands

MATMUL_FAULTS = {
    r"a\.scales: expected shape \[4, 2\], got \[4, 1\]": lambda c: {
        "a": replace(c["a"], scales=c["a"].scales[:, :1])
    },
    r"b\.scales: expected shape \[1, 2\], got \[2, 1\]": lambda c: {
        "b": replace(c["b"], scales=c["b"].scales.T)
    },
    r"b\.scales: expected fp32, got BFloat16": lambda c: {
        "b": replace(c["b"], scales=c["b"].scales.bfloat16())
    },
    r"a\.codes: expected float8_e4m3fn, got Float8_e5m2": lambda c: {
        "a": replace(c["a"], codes=c["a"].codes.view(torch.float8_e5m2))
    },
    r"b: expected shape \[N, 256\] to match the activations, got \[64, 200\]": lambda c: {
        "b": replace(c["b"], codes=c["b"].codes[:, :200])
    },
    r"b: expected 2 axes, got shape \[1, 64, 256\]": lambda c: {
        "b": replace(c["b"], codes=c["b"].codes[None], scales=c["b"].scales[None])
    },
    r"a\.block: expected a width of 128 like b's, got 64": lambda c: {
        "a": integers(4, 256, (1, 64), c["a"].device)
    },
    r"bias: expected shape \[64\], got \[1, 64\]": lambda c: {"bias": c["out"][:1].clone()},
    r"bias: expected bf16, fp16 or fp32, got Double": lambda c: {"bias": c["out"][0].double()},
    r"out: expected shape \[4, 64\], got \[4, 63\]": lambda c: {"out": c["out"][:, :63]},
    r"out: expected bf16, fp16 or fp32, got Int": lambda c: {"out": c["out"].view(torch.int32)},
    r"out: expected torch.float16 as out_dtype asks": lambda c: {"out_dtype": torch.float16},
    r"out_dtype: expected bf16, fp16 or fp32, got Char": lambda c: {
        "out": None,
        "out_dtype": torch.int8,
    },
    r"out: expected each element to have its own address": lambda c: {
        "out": c["out"][:1].expand(4, 64)
    },
    r"out: .* overlaps a\.codes": lambda c: {"a": replace(c["a"], codes=c["out"].view(FP8))},
    r"out: .* overlaps b\.scales": lambda c: {"b": replace(c["b"], scales=c["out"][3:, 62:])},
    r"out: .* overlaps bias": lambda c: {"bias": c["out"][2]},
    r"max_sms: expected a positive count": lambda c: {"max_sms": -1},
}


@pytest.mark.parametrize("message", MATMUL_FAULTS)
def test_matmul(device, message):
    a, b = operands(4, 64, 256, device)
    out = torch.full((4, 64), 7.0, device=device)
    call = {"a": a, "b": b, "out": out}
    with pytest.raises(ValueError, match=message):
        octavo.matmul(**call | MATMUL_FAULTS[message](call))
    assert (out == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("stray", ["a.scales", "b.codes", "b.scales", "bias", "out"])
def test_tensors_on_different_devices(stray):
    a, b = operands(4, 64, 256, "cuda")
    tensors = {"a.scales": a.scales, "b.codes": b.codes, "b.scales": b.scales}
    tensors |= {"bias": torch.zeros(64, device="cuda"), "out": torch.zeros(4, 64, device="cuda")}
    tensors[stray] = tensors[stray].cpu()
    a = replace(a, scales=tensors["a.scales"])
    b = replace(b, codes=tensors["b.codes"], scales=tensors["b.scales"])
    with pytest.raises(ValueError, match=f"{stray}: expected a tensor on cuda:0 .* on cpu"):
        octavo.matmul(a, b, tensors["bias"], out=tensors["out"])


def test_weights_left_on_the_meta_device(device):
    a, b = operands(4, 64, 256, device)
    with pytest.raises(ValueError, match=r"b\.codes: expected a tensor on c"):
        octavo.matmul(a, b.to("meta"))
    with pytest.raises(ValueError, match=r"weight\.codes: expected a tensor on c"):
        octavo.linear(octavo.dequantize(a), b.to("meta"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block": 0}, "block: expected positive sizes, got 0"),
        ({"block": (1, 2, 3)}, r"block: expected a width or \(rows, cols\)"),
        ({"scale_format": "float32"}, "scale_format: expected 'fp32' or 'ue8m0', got 'float32'"),
        ({"scale_layout": "mn"}, "scale_layout: expected 'row_major' or 'column_major'"),
        ({"floor": 0.0}, "floor: expected a finite value of at least 1e-35, got 0"),
        ({"floor": math.nan}, "floor: expected a finite value"),
    ],
)
def test_quantize_options(device, options, message):
    with pytest.raises(ValueError, match=message):
        octavo.quantize(torch.ones(2, 128, device=device), **options)


def test_quantize_input(device):
    with pytest.raises(ValueError, match="x: expected bf16, fp16 or fp32, got Long"):
        octavo.quantize(torch.ones(2, 128, dtype=torch.int64, device=device))
    with pytest.raises(ValueError, match="x: expected 1 or more axes"):
        octavo.quantize(torch.tensor(1.0, device=device))


LINEAR_FAULTS = {
    r"weight: expected shape \[N, 100\]": lambda c: {"x": c["x"][:, :100]},
    r"x: expected bf16, fp16 or fp32, got Double": lambda c: {"x": c["x"].double()},
    r"bias: expected shape \[128\], got \[127\]": lambda c: {"bias": c["x"][0, 1:]},
    r"out: expected shape \[4, 128\], got \[3, 128\]": lambda c: {"out": c["out"][1:]},
    r"out: .* overlaps x": lambda c: {"x": c["out"]},
    # A GPU reads a copy of these rows.
    r"out: expected memory .* overlaps x": lambda c: {
        "x": c["out"].flatten()[1:].as_strided((4, 128), (127, 1))
    },
    r"out: .* overlaps weight\.scales": lambda c: {
        "weight": map_tensors(c["weight"], lambda x: _stored_in(c["out"], x), "scales")
    },
    r"weight\.scales: expected a tensor on": lambda c: {
        "weight": map_tensors(c["weight"], lambda x: x.to("meta"), "scales")
    },
    r"max_sms: expected a positive count": lambda c: {"max_sms": -1},
    r"input_format: expected 'none' or 'fp8' or 'int8', got 'bf16'": lambda c: {
        "input_format": "bf16"
    },
}


def _stored_in(buffer, tensor):
    return buffer.flatten().view(tensor.dtype)[: tensor.numel()].view_as(tensor)


@over(KINDS, lambda row: row.inputs == torch.bfloat16)
@pytest.mark.parametrize("input_format", [None, "none"])
def test_linear(device, row, input_format):
    case = Case(row, 4, 128, 128, device)
    out = torch.full_like(case.a, 7)
    call = {"x": case.a, "weight": case.b, "out": out, "input_format": input_format}
    for message, fault in LINEAR_FAULTS.items():
        if row.format.has_records and r"weight\.scales" in message:  # It has a copy of its own.
            continue
        with pytest.raises(ValueError, match=message):
            octavo.linear(**call | fault(call))
    assert (out == 7).all()


def test_int8_inputs_need_sums_that_stay_exact(device):
    for k, group_size in [(256, 128), (131_072, None)]:
        x = torch.ones(2, k, device=device)
        weight = octavo.quantize_weight(x, "int8", group_size=group_size)
        with pytest.raises(ValueError, match="b: expected one scale along K and K under 131072"):
            octavo.matmul(octavo.quantize_int8(x), weight)
        assert "inputs=fp32" in octavo.explain_matmul(x, weight, input_format="int8")
        torch.testing.assert_close(octavo.linear(x, weight), x @ x.T)


def test_quantized_inputs_take_no_input_format():
    with pytest.raises(ValueError, match="input_format: expected None for quantised inputs"):
        octavo.explain_matmul(*operands(4, 8, 128, "cpu"), input_format="fp8")


def test_an_out_whose_leading_axes_do_not_merge(device):
    weight = integers(8, 8, (128, 128), device)
    x = torch.ones(4, 2, 8, device=device).transpose(0, 1)
    overlapping = torch.zeros(100, device=device).as_strided((2, 4, 8), (8, 8, 1))
    for out in (overlapping, overlapping[:1].expand(2, 4, 8)):
        with pytest.raises(ValueError, match="out: expected each element to have its own address"):
            octavo.linear(x, weight, out=out)
    with pytest.raises(ValueError, match=r"out: .* overlaps x"):
        octavo.linear(x, weight, out=x)


def test_an_out_that_pytorch_treats_specially():
    a, b = operands(4, 8, 128, "cpu")
    with pytest.raises(ValueError, match="out: expected a plain tensor"):
        octavo.matmul(a, b, out=torch.zeros(4, 8, dtype=torch.complex64).conj().imag)
    with pytest.raises(ValueError, match="out: expected a tensor that needs no gradient"):
        octavo.matmul(a, b, out=torch.zeros(4, 8, requires_grad=True))


def test_python_types():
    x = torch.ones(4, 128)
    with pytest.raises(TypeError, match=r"weight: expected a QuantizedTensor.* got Tensor"):
        octavo.linear(x, x)
    with pytest.raises(TypeError, match="x: expected a tensor, got list"):
        octavo.quantize([1.0])
    with pytest.raises(TypeError, match="block: expected integers or None, got float"):
        octavo.quantize(x, 128.0)
    with pytest.raises(TypeError):
        octavo.quantize(x).to(torch.float16)


def test_an_unknown_back_end(device, monkeypatch):
    monkeypatch.setenv("OCTAVO_BACKEND", "sm70")
    with pytest.raises(ValueError, match="OCTAVO_BACKEND: expected reference, cpu, sm80 or sm90"):
        octavo.quantize(torch.ones(2, 128, device=device))


@pytest.mark.parametrize("backend", ["sm80", "sm90"])
def test_a_gpus_back_end_on_a_machine_with_no_driver(backend, monkeypatch):
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
        pytest.skip("needs a machine with no CUDA driver")
    monkeypatch.setenv("OCTAVO_BACKEND", backend)
    with pytest.raises(RuntimeError, match=f"OCTAVO_BACKEND asks for {backend}, but this "):
        octavo.quantize(torch.ones(2, 128))


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("OCTAVO_BACKEND", "cpu")
    monkeypatch.setenv("OCTAVO_CPU_ISA", "mmx")
    with pytest.raises(
        ValueError, match=r"OCTAVO_CPU_ISA: expected portable, .* or amx, got 'mmx'"
    ):
        octavo.quantize(torch.ones(2, 128))


def test_an_instruction_set_that_the_processor_lacks(monkeypatch):
    if "amx" in torch.ops.octavo.cpu_isas():
        pytest.skip("this processor has them all")
    monkeypatch.setenv("OCTAVO_BACKEND", "cpu")
    monkeypatch.setenv("OCTAVO_CPU_ISA", "amx")
    with pytest.raises(RuntimeError, match="OCTAVO_CPU_ISA asks for amx, but this processor"):
        octavo.quantize(torch.ones(2, 128))


def test_a_result_too_large_for_memory(device):
    x = torch.zeros(1, 128, dtype=torch.bfloat16, device=device).expand(2**31 - 1, 128)
    weight = octavo.quantize_weight(torch.zeros(2**17, 128, device=device), "fp8")
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        octavo.linear(x, weight)
