"""Times the candidate plans for many shapes, as data for fit_cost_model.cpp. Needs an sm90 GPU."""

import argparse
import random
import re
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import octavo
from octavo._bench.cases import DenseCase, W4A8Case, load_cases
from octavo._bench.operands import random_quantized, random_w4a8, rotation
from octavo._bench.timing import GraphTimer
from octavo._plans import Plan, all_plans

# Hidden sizes, projection widths and tensor-parallel shards of common models.
WIDTHS = [512, 768, 1024, 1536, 2048, 2304, 2560, 3072, 3584, 4096, 4608, 5120, 6144, 7168, 8192]
WIDTHS += [9728, 11008, 12288, 14336, 18432, 28672]
MOST_OPERATIONS = 3e11  # Larger products take long to time and teach nothing new.
MOST_TOKENS = 8192
ROUNDS = 3
W4A8 = (0, 0)  # Stands for the block.


def random_shapes(count: int, seed: int) -> Iterator[tuple[int, int, int]]:
    choose = random.Random(seed)
    while count:
        m = round(MOST_TOKENS ** choose.random() ** 0.75)
        n, k = choose.choice(WIDTHS), choose.choice(WIDTHS)
        if 2 * m * n * k <= MOST_OPERATIONS and 2e6 <= n * k <= 1.3e8:
            count -= 1
            yield m, n, k


def is_plausible(plan: Plan, m: int, n: int) -> bool:
    """Leaves out tiles so ill-suited to the shape that they would only cost time."""
    tokens, channels = map(int, re.findall(r"tile=(\d+)x(\d+)", plan.description)[0])
    if "scales=1x" in plan.description:
        return m <= 512 or tokens > 64
    if "split_k" in plan.description and "unswapped" not in plan.description:
        return m <= (6 if tokens <= 64 else 12) * tokens and tokens <= max(16, 2.2 * m)
    many_waves = m * n > 6 * 132 * tokens * channels
    return tokens <= max(64, 2 * m) and not (many_waves and m > 128 and tokens * channels < 12288)


def sweep(m: int, n: int, k: int, block: tuple[int, int]) -> dict[str, float]:
    device = torch.device("cuda")
    a, b = (
        random_w4a8(m, n, k, device)
        if block == W4A8
        else (random_quantized(m, k, (1, block[1]), device), random_quantized(n, k, block, device))
    )
    weights = rotation(b)
    out = torch.empty(m, n, dtype=torch.bfloat16, device=device)
    chosen = octavo.explain_matmul(a, weights[0])
    timers = [
        (plan.description, GraphTimer([partial(plan.run, a, b, out) for b in weights]))
        for plan in all_plans(a, weights[0])
        if plan.description == chosen or is_plausible(plan, m, n)
    ]
    samples: dict[str, list[float]] = {name: [] for name, _ in timers}
    for _ in range(ROUNDS):
        random.shuffle(timers)  # A plan's neighbours change the card's power state.
        for name, timer in timers:
            samples[name].append(timer.measure())
    return {name: statistics.median(each) for name, each in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="appends lines of: m n k block microseconds plan")
    parser.add_argument("--shapes", type=int, default=100, help="how many random shapes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--block", type=int, nargs=2, default=[128, 128])
    parser.add_argument("--w4a8", dest="block", action="store_const", const=W4A8)
    parser.add_argument("--benchmark", action="store_true", help="add the benchmark's shapes")
    args = parser.parse_args()
    cases = load_cases() if args.benchmark else []
    kind = W4A8Case if args.block == W4A8 else DenseCase
    shapes = {(case.m, case.n, case.k) for case in cases if isinstance(case, kind) and case.n}
    with args.output.open("a") as output:
        for shape in [*sorted(shapes), *random_shapes(args.shapes, args.seed)]:
            for plan, time in sweep(*shape, tuple(args.block)).items():
                print(*shape, *args.block, f"{time:.3f}", plan, file=output, flush=True)


if __name__ == "__main__":
    main()
