"""One linear layer in each format. The 8-bit ones take their inputs quantised and as they are."""

import torch

import octavo

device = "cuda" if torch.cuda.is_available() else "cpu"
original = torch.nn.Linear(1024, 512, device=device, dtype=torch.bfloat16)
x = torch.randn(8, 1024, dtype=torch.bfloat16, device=device)
exact = original(x).detach().float()

weights = {
    "FP8 in blocks": octavo.quantize_weight(original.weight, "fp8", group_size=(128, 128)),
    "FP8 by channel": octavo.quantize_weight(original.weight, "fp8"),
    "INT8 by channel": octavo.quantize_weight(original.weight, "int8"),
}
for name, weight in weights.items():
    # Left out, input_format permits the weight's own type, and Octavo uses it where it is faster.
    for input_format in (None, "none"):
        layer = octavo.nn.QuantizedLinear(weight, original.bias, input_format=input_format)
        error = (layer(x) - exact).norm() / exact.norm()
        print(f"{name}, {input_format=}: relative error {error:.4f}")

# These take their inputs as they are, unless input_format says otherwise.
for name in ("int4", "mxfp4", "nvfp4"):
    layer = octavo.nn.QuantizedLinear(octavo.quantize_weight(original.weight, name), original.bias)
    error = (layer(x) - exact).norm() / exact.norm()
    print(f"{name.upper()}: relative error {error:.4f}")
