"""A published model, in every format, against its original on real text.

Where there is no network, OCTAVO_MINILM names a folder that holds the model.
"""

import copy
import os

import pytest
import torch
import transformers

import octavo

pytestmark = pytest.mark.hub

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# Each pair says one thing in two ways.
PAIRS = [
    ("The train to Leeds left twenty minutes late.", "Our rail service north was delayed."),
    ("Knead the dough until it is smooth, then let it rise.", "Bread needs time to prove."),
    ("The central bank raised interest rates again.", "Borrowing money has become dearer."),
    ("A heron stood in the shallows, waiting for a fish.", "The wading bird hunted by the river."),
    ("My laptop will not start after last night's update.", "The computer fails to boot."),
    ("She scored the winning goal in extra time.", "A late strike decided the football match."),
    ("Take one tablet twice a day, with food.", "The medicine should be swallowed at meals."),
    ("Heavy snow is expected in the hills tonight.", "The forecast warns of a blizzard."),
    ("The jury took three days to reach a verdict.", "The trial ended after long deliberation."),
    ("He practises the cello for an hour each morning.", "The musician rehearses every day."),
    ("The telescope found a planet around a distant star.", "Astronomers discovered a new world."),
    ("Plant tomatoes in a sunny spot and water them well.", "How to grow vegetables in a garden."),
]
TEXTS = [text for pair in PAIRS for text in pair]
# For any one text. Each allows about twice the loss that the worst format has on a CPU.
LEAST_COSINE = {"none": 0.995, "permitted": 0.99, "forced": 0.99}


@pytest.fixture(scope="module")
def original():
    source = os.environ.get("OCTAVO_MINILM", MODEL)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        model = transformers.AutoModel.from_pretrained(source, dtype=torch.float32)
    except OSError as error:
        if source != MODEL:
            raise
        pytest.skip(f"needs the hub, or a folder in OCTAVO_MINILM: {error}")
    tokens = tokenizer(TEXTS, padding=True, return_tensors="pt")
    return model, tokens, embeddings(model, tokens)


@torch.no_grad()
def embeddings(model, tokens):
    """The mean over each text's tokens, at unit length, as the model was trained."""
    hidden = model(**{name: each.to(model.device) for name, each in tokens.items()})[0]
    sums = (hidden.float().cpu() * tokens["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(sums)


def similarities(vectors):
    """Of each text to each of the others."""
    count = len(vectors)
    return (vectors @ vectors.T)[~torch.eye(count, dtype=torch.bool)].view(count, -1)


def watch(model, force):
    """Gathers the plan of every call. An 8-bit `input_format` only permits, so this can `force`."""
    plans = []

    def hook(layer, inputs, output):
        x, weight = inputs[0], layer.quantized
        if not force:
            plans.append(octavo.explain_matmul(x, weight, input_format=layer.input_format))
            return output
        is_int8 = layer.input_format == "int8"
        rows = octavo.quantize_int8(x) if is_int8 else octavo.quantize(x, weight.block[1])
        plans.append(octavo.explain_matmul(rows, weight))
        return octavo.matmul(rows, weight, layer.bias, out_dtype=x.dtype)

    for layer in model.modules():
        if isinstance(layer, octavo.nn.QuantizedLinear):
            layer.register_forward_hook(hook)
    return plans


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("inputs", LEAST_COSINE)
@pytest.mark.parametrize("form", ["fp8", "fp8-channel", "int8"])
def test_embeddings_agree_with_the_originals(original, device, form, inputs, dtype):
    model, tokens, want = original
    model = copy.deepcopy(model).to(device)
    own = form.removesuffix("-channel")
    octavo.convert(model, form, input_format="none" if inputs == "none" else own)
    plans = watch(model, force=inputs == "forced")
    got = embeddings(model.to({"bf16": torch.bfloat16, "fp16": torch.float16}[dtype]), tokens)

    assert len(plans) == 6 * 6 + 1  # Each block's linear layers, and the pooler's.
    types = {"none": [dtype], "permitted": [dtype, own], "forced": [own]}[inputs]
    on_hopper = device == "cuda" and torch.ops.octavo.backend(0) == "sm90"
    for plan in plans:
        assert any(f"weights={own} inputs={each}" in plan for each in types), plan
        assert plan.startswith("sm90") or not on_hopper, plan

    cosines = (got * want).sum(1)
    ours, theirs = similarities(got), similarities(want)
    # Of all pairs of a text's neighbours, those that both models put in the same order.
    orders = [each[:, :, None] > each[:, None, :] for each in (ours, theirs)]
    kept = (orders[0] & orders[1]).sum() / orders[1].sum()
    print(f"cosine {cosines.mean():.5f}, least {cosines.min():.5f}; order kept {kept:.2%}")
    assert cosines.min() > LEAST_COSINE[inputs], TEXTS[cosines.argmin()]
    assert torch.equal(ours.argmax(1), theirs.argmax(1))
    assert kept > 0.95


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", ["int4", "mxfp4", "nvfp4"])
def test_4_bit_layers_compute_what_their_values_do(original, device, form, dtype):
    model, tokens, want = original
    quantized, widened = (copy.deepcopy(model).to(device) for _ in range(2))
    for name, layer in widened.named_modules():
        if isinstance(layer, torch.nn.Linear):
            weight = octavo.quantize_weight(layer.weight.to(dtype), form)
            layer.weight.data = octavo.dequantize(weight)
            quantized.set_submodule(name, octavo.nn.QuantizedLinear(weight, layer.bias.clone()))
    got = embeddings(quantized.to(dtype), tokens)

    cosines, own = ((got * each).sum(1) for each in (want, embeddings(widened, tokens)))
    print(f"cosine {cosines.mean():.5f}, least {cosines.min():.5f}; widened {own.min():.5f}")
    assert own.min() > 0.9995
    assert cosines.min() > 0.9, TEXTS[cosines.argmin()]
