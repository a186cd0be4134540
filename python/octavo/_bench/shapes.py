"""The linear layers of published models, and shapes drawn from them at random."""

import math
import random
from collections.abc import Collection, Iterator
from typing import NamedTuple

Layer = tuple[int, int]  # N and K.
Shape = tuple[int, int, int]  # M, N and K.

BANDS = {"decode": (1, 64), "mid": (65, 1024), "prefill": (1025, 8192)}  # The least and most rows.
RANKS = (1, 2, 4, 8)  # Of tensor parallelism.
# A smaller layer shows only the cost of a launch, and a larger one is not served unsharded.
LEAST_WEIGHTS, MOST_WEIGHTS = 1_000_000, 150_000_000


class _Model(NamedTuple):
    """One with grouped-query attention. As in the engines, q, k and v are one layer."""

    hidden: int
    width: int
    heads: int
    kv_heads: int
    head_size: int = 128

    def attention(self, ranks: int) -> list[Layer]:
        heads, kv_heads = self.heads // ranks, math.ceil(self.kv_heads / ranks)
        return [
            ((heads + 2 * kv_heads) * self.head_size, self.hidden),
            (self.hidden, heads * self.head_size),
        ]


class _LatentModel(NamedTuple):
    """One with DeepSeek's latent attention, whose ranks and head sizes these models share."""

    hidden: int
    width: int
    heads: int

    def attention(self, ranks: int) -> list[Layer]:
        heads = self.heads // ranks
        return [(heads * 192, 1536), (heads * 256, 512), (self.hidden, heads * 128)]


MODELS: dict[str, _Model | _LatentModel] = {
    "DeepSeek-V3": _LatentModel(7168, 18432, 128),
    "Gemma-2-9B": _Model(3584, 14336, 16, 8, 256),
    "Gemma-3-12B": _Model(3840, 15360, 16, 8, 256),
    "Gemma-3-27B": _Model(5376, 21504, 32, 16),
    "GLM-4.5": _Model(5120, 12288, 96, 8),
    "Kimi-K2": _LatentModel(7168, 18432, 64),
    "Llama-2-7B": _Model(4096, 11008, 32, 32),
    "Llama-3-8B": _Model(4096, 14336, 32, 8),
    "Llama-3-70B": _Model(8192, 28672, 64, 8),
    "Llama-3.1-405B": _Model(16384, 53248, 128, 8),
    "Llama-3.2-1B": _Model(2048, 8192, 32, 8, 64),
    "Llama-3.2-3B": _Model(3072, 8192, 24, 8),
    "Mistral-Large-2": _Model(12288, 28672, 96, 8),
    "Mistral-Small-24B": _Model(5120, 32768, 32, 8),
    "Phi-4": _Model(5120, 17920, 40, 10),
    "Qwen2.5-7B": _Model(3584, 18944, 28, 4),
    "Qwen2.5-32B": _Model(5120, 27648, 40, 8),
    "Qwen3-1.7B": _Model(2048, 6144, 16, 8),
    "Qwen3-4B": _Model(2560, 9728, 32, 8),
    "Qwen3-8B": _Model(4096, 12288, 32, 8),
    "Qwen3-14B": _Model(5120, 17408, 40, 8),
    "Qwen3-32B": _Model(5120, 25600, 64, 8),
    "Yi-34B": _Model(7168, 20480, 56, 8),
}


def model_layers() -> list[Layer]:
    """Every model's layers and their shards, but for those that would cut a block of 128."""
    return sorted(
        {
            (n, k)
            for model in MODELS.values()
            for n, k in _shards(model)
            if n % 128 == 0 and k % 128 == 0 and LEAST_WEIGHTS <= n * k <= MOST_WEIGHTS
        }
    )


def _shards(model: _Model | _LatentModel) -> Iterator[Layer]:
    for ranks in RANKS:
        if model.heads % ranks == 0:
            width = model.width // ranks
            yield from model.attention(ranks)
            yield from [(2 * width, model.hidden), (model.hidden, width)]  # Gate and up are fused.


def draw_rows(band: str, source: random.Random) -> int:
    """A row count whose logarithm is uniform over the band."""
    least, most = BANDS[band]
    return int(least * ((most + 1) / least) ** source.random())


def draw_shapes(band: str, seed: int, count: int, excluded: Collection[Layer]) -> list[Shape]:
    """Different layers, each with a row count of its own. The least work comes first."""
    source = random.Random(f"{band} {seed}")
    layers = [layer for layer in model_layers() if layer not in excluded]
    shapes = [(draw_rows(band, source), n, k) for n, k in source.sample(layers, count)]
    return sorted(shapes, key=math.prod)
