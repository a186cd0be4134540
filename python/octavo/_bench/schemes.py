"""The ways to quantise a layer that the benchmark and the plan sweep know by name."""

from dataclasses import dataclass, replace

from octavo._operands import InputFormat


@dataclass(frozen=True)
class Scheme:
    """A format for the weights, and the type that the inputs are quantised to."""

    weights: str
    inputs: InputFormat
    block_rows: int = 1
    block_cols: int | None = None
    """With `block_rows`, the weights that share a scale. `None` stands for all of K."""
    has_zeros: bool = False

    @property
    def is_four_bit(self) -> bool:
        """Whether it is one of the published 4-bit formats, which QServe's is not."""
        return self.weights in ("int4", "mxfp4", "nvfp4")

    def block(self, k: int) -> tuple[int, int]:
        return self.block_rows, self.block_cols or k


_QUANTIZED_INPUTS = {
    "block": Scheme("fp8", "fp8", 128, 128),
    "block64": Scheme("fp8", "fp8", 64, 64),
    "mxfp8": Scheme("fp8", "fp8", 1, 32),
    "channel": Scheme("fp8", "fp8"),
    "int8": Scheme("int8", "int8"),
    "w4a8": Scheme("qserve", "int8", 1, 128),
    "w4a8_channel": Scheme("qserve", "int8"),
}
SCHEMES = {
    **_QUANTIZED_INPUTS,
    **{
        f"{name}_bf16": replace(scheme, inputs="none")
        for name, scheme in _QUANTIZED_INPUTS.items()
        if scheme.weights != "qserve"
    },
    "int8_group_bf16": Scheme("int8", "none", 1, 128),
    "int4_bf16": Scheme("int4", "none", 1, 128),
    "int4_zeros_bf16": Scheme("int4", "none", 1, 128, has_zeros=True),
    "int4_g32_bf16": Scheme("int4", "none", 1, 32),
    "int4_g32_zeros_bf16": Scheme("int4", "none", 1, 32, has_zeros=True),
    "mxfp4_bf16": Scheme("mxfp4", "none", 1, 32),
    "nvfp4_bf16": Scheme("nvfp4", "none", 1, 16),
    "int4_fp8": Scheme("int4", "fp8", 1, 128),
    "mxfp4_fp8": Scheme("mxfp4", "fp8", 1, 32),
}
