"""A gated MLP and a layer of experts, sharded: `torchrun --nproc-per-node 2 examples/parallel.py`.

Each of two ranks has 192 of the 384 columns, which cuts a block of 128.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor

import octavo
from octavo.parallel import column_parallel, expert_parallel, row_parallel

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
if on_gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.set_default_device("cuda")
dist.init_process_group("nccl" if on_gpus else "gloo")
torch.manual_seed(0)  # Every rank makes the same weights, as it would load them.

gate_up = octavo.nn.Fp8Linear.from_linear(torch.nn.Linear(256, 2 * 384))
down = octavo.nn.Fp8Linear.from_linear(torch.nn.Linear(384, 256))
experts = octavo.nn.Fp8Experts.from_quantized(
    octavo.quantize(torch.randn(8, 2 * 384, 256) / 16, (128, 128)),
    octavo.quantize(torch.randn(8, 256, 384) / 16, (128, 128)),
)
x = torch.randn(4, 256)
weights, ids = torch.randn(4, 8).softmax(1).topk(2)


def mlp(first: torch.nn.Module, second: torch.nn.Module) -> Tensor:
    gate, up = first(x).chunk(2, -1)
    result: Tensor = second(torch.nn.functional.silu(gate) * up)
    return result


results = {
    "tensor-parallel MLP": (
        mlp(column_parallel(gate_up, parts=2), row_parallel(down)),
        mlp(gate_up, down),
    ),
    "expert-parallel layer": (expert_parallel(experts)(x, ids, weights), experts(x, ids, weights)),
}
if dist.get_rank() == 0:
    for name, (sharded, whole) in results.items():
        print(f"{name}: differs from one process by {(sharded - whole).norm() / whole.norm():.1e}")
dist.destroy_process_group()
