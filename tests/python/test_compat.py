import pytest
import torch

from experts import Grouped
from four_bit import Product
from octavo import compat
from support import FLOATS, assert_exact, assert_same_bits, expected_quantization, operands


@pytest.mark.parametrize("scale_fmt", [None, "ue8m0"])
def test_act_quant_returns_codes_then_scales(device, scale_fmt):
    x = torch.randn(2, 9, 448, device=device).bfloat16()
    want = expected_quantization(x.cpu(), (1, 64), ue8m0=scale_fmt is not None)
    codes, scales = compat.act_quant_triton(x, block_size=64, scale_fmt=scale_fmt)
    assert_same_bits(codes, want.codes)
    assert_same_bits(scales, want.scales)


def test_act_quant_lists_the_formats(device):
    with pytest.raises(ValueError, match="scale_fmt: expected None or 'ue8m0', got 'float32'"):
        compat.act_quant(torch.ones(1, 128, device=device), scale_fmt="float32")


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_row_quantizer_returns_scales_then_codes(device, dtype):
    x = torch.randn(2, 33, 2, 200, device=device).to(dtype)
    want = expected_quantization(x.cpu(), (1, 200))
    kernel = compat.FP8QuantKernel(*x.shape, dtype, config={"block_m": 32}, tune=True)
    for scales, codes in (kernel(x), kernel.forward(x)):
        assert_same_bits(scales, want.scales[..., 0])
        assert_same_bits(codes, want.codes)


def test_the_row_quantizer_checks_its_input():
    kernel = compat.FP8QuantKernel(1, 7, 1, 64, torch.float16)
    with pytest.raises(ValueError, match=r"x: expected torch.float16 \[1, 7, 1, 64\]"):
        kernel(torch.ones(1, 7, 1, 32, dtype=torch.float16))


def test_the_row_quantizer_takes_empty_rows(device):
    kernel = compat.FP8QuantKernel(1, 2, 3, 0, torch.float32)
    scales, codes = kernel(torch.empty(1, 2, 3, 0, device=device))
    assert (scales.shape, codes.shape) == ((1, 2, 3), (1, 2, 3, 0))


@pytest.mark.parametrize("block", [[128, 128], [64, 128], [128, 64]])
def test_block_matmul(device, block):
    a, b = operands(17, 200, 384, device, tuple(block))
    tensors = (a.codes, b.codes, a.scales, b.scales)
    assert compat.w8a8_block_fp8_matmul(*tensors, block).dtype == torch.bfloat16
    assert_exact(compat.w8a8_block_fp8_matmul(*tensors, block, output_dtype=torch.float32), a, b)


def _sglang_arguments(case, out):
    experts, n, k = case.b.shape
    sizes = torch.tensor([0, n, k], dtype=torch.int32, device=out.device).repeat(experts, 1)
    sizes[:, 0] = case.groups["counts"]
    return {
        "output": out,
        "a": case.a.codes,
        "b": case.b.codes,
        "scales_a": case.a.scales,
        "scales_b": case.b.scales,
        "stride_a": sizes[:, 2],
        "stride_b": sizes[:, 2].long(),
        "stride_d": sizes[:, 1],
        "problem_sizes": sizes,
        "expert_offsets": case.groups["starts"],
        "workspace": out.new_empty(0, dtype=torch.uint8),
    }


@pytest.mark.parametrize(("n", "k"), [(192, 384), (256, 256)])
@pytest.mark.parametrize("k_first", [True, False])
@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_sglangs_grouped_matmul(device, n, k, k_first, index):
    case = Grouped([0, 5, 70, 1], n, k, device, index=index)
    arguments = _sglang_arguments(case, out := case.blank(torch.float16))
    if k_first:
        arguments |= {"b": case.b.codes.mT, "scales_b": case.b.scales.mT}
    compat.es_fp8_blockwise_scaled_grouped_mm(*arguments.values())
    case.assert_exact(out)


@pytest.mark.parametrize(
    "name", ["output", "a", "b", "scales_a", "scales_b", "problem_sizes", "expert_offsets"]
)
def test_sglangs_grouped_matmul_names_a_bad_shape(name):
    case = Grouped([2, 5], 128, 256, "cpu")
    arguments = _sglang_arguments(case, case.blank())
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        compat.es_fp8_blockwise_scaled_grouped_mm(**arguments | {name: arguments[name][None]})


def test_sglangs_grouped_matmul_names_what_disagrees():
    case = Grouped([2, 5], 192, 128, "cpu")
    good = _sglang_arguments(case, case.blank())
    for complaint, change in {
        "b: expected an axis of K = 64": {"a": good["a"][:, :64]},
        "expert_offsets: expected torch.int32 or": {
            "expert_offsets": good["expert_offsets"].short()
        },
        r"problem_sizes: .* expert 0 has \[96, 64\]": {"problem_sizes": good["problem_sizes"] // 2},
    }.items():
        with pytest.raises(ValueError, match=complaint):
            compat.es_fp8_blockwise_scaled_grouped_mm(**good | change)


def _qserve_arguments(case):
    return {
        "in_feats": case.a.codes,
        "kernel": case.b.packed,
        "zeros": case.b.group_zeros,
        "scales_i8": case.b.group_scales,
        "wscales": case.b.scales,
        "ascales": case.a.scales,
    }


@pytest.mark.parametrize("n", [32, 96])
def test_qserves_matmul(device, n):
    case = Product(17, n, 256, device)
    want, arguments = case.expected(torch.float16), _qserve_arguments(case)
    assert_same_bits(compat.qserve_w4a8_per_group_gemm(*arguments.values()), want)
    arguments |= {name: arguments[name][:, None] for name in ("wscales", "ascales")}
    out = torch.empty_like(want)
    assert compat.qserve_w4a8_per_group_gemm(**arguments, out_feats=out) is out
    assert_same_bits(out, want)


@pytest.mark.parametrize("name", ["in_feats", "kernel", "zeros", "scales_i8", "wscales", "ascales"])
def test_qserves_matmul_names_a_bad_shape(name):
    arguments = _qserve_arguments(Product(3, 64, 256, "cpu"))
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        compat.qserve_w4a8_per_group_gemm(**arguments | {name: arguments[name][..., 1:]})
