"""Runs a mixture-of-experts layer in FP8, and compares it with the unquantised one."""

import torch

import octavo

device = "cuda" if torch.cuda.is_available() else "cpu"
experts, hidden, width = 8, 512, 256
gate_up = torch.randn(experts, 2 * width, hidden, device=device) / hidden**0.5
down = torch.randn(experts, hidden, width, device=device) / width**0.5
x = torch.randn(16, hidden, device=device)
weights, ids = torch.randn(16, experts, device=device).softmax(1).topk(2)

y = octavo.moe(
    x, ids, weights, octavo.quantize(gate_up, (128, 128)), octavo.quantize(down, (128, 128))
)

gate, up = torch.einsum("tcnh,th->tcn", gate_up[ids], x).chunk(2, -1)
exact = torch.einsum("tchi,tci,tc->th", down[ids], torch.nn.functional.silu(gate) * up, weights)
print(f"relative error: {(y - exact).norm() / exact.norm():.4f}")
