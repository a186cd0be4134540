"""NVIDIA's ModelOpt: FP8, MXFP8 and NVFP4, alone or mixed."""

from collections.abc import Iterator

from octavo._formats.files import TensorFiles
from octavo._formats.scheme import PER_CHANNEL, PER_TENSOR, Block
from octavo._formats.settings import Settings
from octavo._formats.source import Source, e2m1_source, fp8_source, scaled_keys
from octavo._four_bit.stored import BYTES
from octavo._operands import InputFormat

METHODS = ("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed")
_FP8_BLOCKS: dict[str, Block] = {
    "fp8": PER_TENSOR,
    "fp8_per_channel_per_token": PER_CHANNEL,
    "fp8_pb_wo": (128, 128),
    "mxfp8": (1, 32),
}
_ALGORITHMS = (*_FP8_BLOCKS, "nvfp4", "w4a16_nvfp4", "nvfp4_awq", "mxfp4", "w4a8_mxfp4_fp8")


def sources(settings: Settings, files: TensorFiles) -> Iterator[Source]:
    if settings.has("quantization"):
        settings = settings.section("quantization")
    algorithms = {settings.choice("quant_algo", *_ALGORITHMS, "mixed_precision")}
    if "mixed_precision" in algorithms:
        layers = settings.sections("quantized_layers")
        algorithms = {each.choice("quant_algo", *_ALGORITHMS) for each in layers} or {*_FP8_BLOCKS}
    blocks = [block for name, block in _FP8_BLOCKS.items() if name in algorithms] or [PER_TENSOR]
    by_fp8: InputFormat = "none" if "fp8_pb_wo" in algorithms else "fp8"
    by_e2m1: InputFormat = "fp8" if algorithms == {"w4a8_mxfp4_fp8"} else "none"
    for key, scales in scaled_keys(files):
        if files.entries[key].dtype in BYTES:
            yield e2m1_source(files, key, scales, f"{scales}_2", by_e2m1)
        else:
            yield fp8_source(files, key, scales, blocks, by_fp8)
