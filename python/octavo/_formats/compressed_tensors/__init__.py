"""compressed-tensors, which llm-compressor writes: every format but QServe's, alone or mixed."""

from octavo._formats.compressed_tensors.reading import sources
from octavo._formats.compressed_tensors.writing import config, tensors, with_idle_fp8_group

METHODS = ("compressed-tensors", "compressed_tensors")

__all__ = ["METHODS", "config", "sources", "tensors", "with_idle_fp8_group"]
