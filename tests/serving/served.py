"""The checkpoints that the engines serve in these tests, and what their results should be."""

import shutil

import torch
import transformers

import octavo
import tiny_models
from octavo._formats.compressed_tensors import with_idle_fp8_group

# The flags of `octavo quantize`.
OWN = {
    "fp8": ["--format", "fp8"],
    "fp8-64": ["--format", "fp8", "--block", "64"],
    "fp8-weight-only": ["--format", "fp8", "--input-format", "none"],
    "fp8-channel": ["--format", "fp8-channel"],
    "fp8-channel-weight-only": ["--format", "fp8-channel", "--input-format", "none"],
    "int8": ["--format", "int8"],
    "int8-weight-only": ["--format", "int8", "--input-format", "none"],
    "int4": ["--format", "int4"],
    "mxfp4": ["--format", "mxfp4"],
    "nvfp4": ["--format", "nvfp4"],
}
ON_A_GPU = [
    *(("llama", name) for name in OWN),
    *(("qwen3_moe", name) for name in ("fp8", "fp8-channel", "int4", "mxfp4", "nvfp4")),
]
# The recipes of foreign_checkpoints.py that either engine loads.
RECIPES = [
    "awq", "ct-int4", "ct-mxfp4-and-mxfp8", "gptq-8-bit-and-dynamic", "gptq-symmetric-act-order",
    "gptq-symmetric-channel", "modelopt-blocks", "modelopt-fp8", "modelopt-nvfp4",
]  # fmt: skip
EXPERT_RECIPES = [
    "awq", "awq-experts", "ct-int4", "ct-int4-zeros", "ct-int8", "ct-mxfp8", "gptq-8-bit",
    "gptq-experts", "gptq-symmetric", "gptq-symmetric-act-order", "gptq-symmetric-channel",
    "modelopt-fp8", "modelopt-nvfp4",
]  # fmt: skip
QUANTISED_INPUTS = {"fp8", "fp8-64", "fp8-channel", "int8", "modelopt-fp8"}
ONLY_EXPERTS = ("awq-experts", "gptq-experts", "gpt-oss")  # Their linear layers are not quantised.
PARTS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
SIZES = {"hidden_size": 256, "intermediate_size": 512}
LAYERS, MOE_LAYERS = 8, 6
DOWN = "model.layers.1.mlp.down_proj"
EXPERTS = "model.layers.1.mlp.experts"
TOKENS = torch.arange(5, 29)


def edited(folder, copy, *, config=None, tensors=None):
    """`config` changes the quantization_config."""
    shutil.copytree(folder, copy)
    if config:
        tiny_models.edit_config(copy, lambda content: config(content["quantization_config"]))
    if tensors:
        tiny_models.edit_tensors(copy, tensors)
    return copy


def add_what_transformers_needs(config):
    """As Octavo does for some architectures."""
    config.update(with_idle_fp8_group(config, "no_experts_are_quantized"), dequantize=True)


def distance(got, want):
    return float((got - want).norm() / want.norm())


def reference(folder):
    if (folder / "values").exists():
        return transformers.AutoModelForCausalLM.from_pretrained(folder / "values")
    original = transformers.AutoModelForCausalLM.from_pretrained(folder.parent / "plain")
    return tiny_models.twin(tiny_models.load(folder), original)


def routed_tokens(hidden_size):
    """Tokens, and for each its two experts of the four, and their weights."""
    generator = torch.Generator().manual_seed(0)
    weights, ids = torch.rand(19, 4, generator=generator).topk(2)
    return torch.randn(19, hidden_size, generator=generator).bfloat16(), ids.int(), weights


def assert_mixes(run, want, quantises_inputs):
    """`run` takes what `routed_tokens` gives, and `want` is the reference model."""
    x, ids, weights = routed_tokens(want.config.hidden_size)
    expected = want.get_submodule(EXPERTS)(x.float(), ids.long(), weights).detach()
    error = distance(run(x, ids, weights), expected)
    assert 0.01 < error < 0.07 if quantises_inputs else error < 0.01


def multiply(layer, x):
    return layer.quant_method.apply(layer, x, None)


def quantises_inputs(model, folder):
    layer, own = (each.get_submodule(DOWN) for each in (model, tiny_models.load(folder)))
    x = torch.randn(7, layer.input_size, dtype=torch.bfloat16)
    exact = octavo.linear(x, own.quantized, input_format="none")
    return distance(multiply(layer, x), exact) > 0.006


def addresses(model):
    return {name: each.data_ptr() for name, each in model.named_parameters()}


def assert_holds(layer, path, want):
    """`want` is the reference model, in which a fused layer is several."""
    parent, _, own = path.rpartition(".")
    parts = [want.get_submodule(f"{parent}.{part}") for part in PARTS.get(own, [own])]
    weight = multiply(layer, torch.eye(layer.input_size, dtype=torch.bfloat16)).T
    # A scale and the result are each rounded to bf16, and some references are as well.
    torch.testing.assert_close(
        weight.float(), torch.cat([part.weight for part in parts]), rtol=3 * 2**-8, atol=0
    )


def assert_traces_once(layer):
    graphs = []
    torch.compiler.reset()
    traced = torch.compile(
        multiply, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for rows in range(16, 0, -1):
        x = torch.randn(rows, layer.input_size, dtype=torch.bfloat16)
        torch._dynamo.decorators.mark_unbacked(x, 0)
        assert torch.equal(traced(layer, x), multiply(layer, x))
    assert len(graphs) == 1


def bytes_of(tensors):
    """Memory that they share counts once."""
    storages = [each.untyped_storage() for each in tensors]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def written_for_a_gpu(kind, name, parent):
    """A checkpoint of `ON_A_GPU`, in sizes that the engines' kernels take."""
    torch.manual_seed(0)
    sizes = SIZES | {"head_dim": 64, "num_hidden_layers": 1, "moe_intermediate_size": 256}
    return tiny_models.quantized(kind, parent, *OWN[name], **sizes)[1]


def generation_error(folder, tokens, log_probabilities):
    """Against the reference, for the `tokens` that an engine gave after `TOKENS`."""
    logits = reference(folder)(torch.cat([TOKENS, tokens[:-1]])[None]).logits[0].detach()
    both = log_probabilities, logits[-len(tokens) :]
    return distance(*(each - each.mean(1, True) for each in both))
