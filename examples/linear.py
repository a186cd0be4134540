"""A linear layer in FP8, on the GPU if there is one."""

import torch

import octavo

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(8, 1024, dtype=torch.bfloat16, device=device)
weight = torch.randn(512, 1024, dtype=torch.bfloat16, device=device)
bias = torch.randn(512, dtype=torch.bfloat16, device=device)

w = octavo.quantize(weight, block=(128, 128))  # Once, when the model loads.
y = octavo.linear(x, w, bias)

exact = torch.nn.functional.linear(x.float(), weight.float(), bias.float())
print(f"relative error: {(y - exact).norm() / exact.norm():.4f}")
