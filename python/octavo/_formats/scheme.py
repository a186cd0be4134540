"""One way to quantise a weight and its inputs, in no family's words."""

from dataclasses import dataclass

from octavo._operands import InputFormat

Block = tuple[int | None, int | None]
"""The rows and columns that share a scale. `None` stands for a whole axis."""

PER_TENSOR: Block = None, None
PER_CHANNEL: Block = 1, None


@dataclass(frozen=True)
class Scheme:
    format: str
    block: Block
    input_format: InputFormat
    has_zeros: bool = False
    has_g_idx: bool = False


def is_packed(format: str, input_format: InputFormat) -> bool:
    """Whether it is written `[N, K]` with several codes to a word, as weight-only integers are."""
    return format != "fp8" and (format, input_format) != ("int8", "int8")
