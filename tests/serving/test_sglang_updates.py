"""Updates of the weights that Octavo holds in SGLang."""

import pytest
import torch
from safetensors.torch import load_file

pytest.importorskip("sglang", reason="`make test-serving` installs SGLang")

from served import (
    LAYERS,
    edited,
)
from sglang_workers import FOREIGN, REPACKED, SERVED, serve, tensors_of


@pytest.mark.parametrize("name", SERVED)
def test_an_update_lands_at_the_addresses_that_graphs_captured(checkpoint, name):
    wants = [serve(checkpoint(name, seed)).logits() for seed in (0, 1)]
    served = serve(checkpoint(name), load_format="dummy")
    assert len(served.taken()) == LAYERS
    before = served.addresses()
    for seed, want in enumerate(wants):
        assert served.update(checkpoint(name, seed))[0]
        assert served.addresses() == before
        assert torch.equal(served.logits(), want)


@pytest.mark.parametrize("name", [*REPACKED, *FOREIGN])
def test_an_update_keeps_what_it_leaves_out(checkpoint, name):
    served = serve(checkpoint(name))
    before = served.logits()
    assert served.update(checkpoint(name), weight_name_filter=lambda key: "k_proj" in key)[0]
    assert torch.equal(served.logits(), before)


def test_an_update_that_fails_is_rolled_back(checkpoint, tmp_path):
    def spoil(tensors):
        tensors["model.layers.1.self_attn.o_proj.weight_scale"].fill_(0xFF)

    served = serve(checkpoint("mxfp4"))
    before = served.logits()
    succeeded, message = served.update(
        edited(checkpoint("mxfp4", 1), tmp_path / "a", tensors=spoil)
    )
    assert not succeeded
    assert "neither NaN nor negative" in message
    assert torch.equal(served.logits(), before)


def test_an_update_may_not_drop_the_gather_that_graphs_captured(checkpoint, tmp_path):
    def put_in_order(tensors):
        for key in [key for key in tensors if key.endswith("g_idx")]:
            tensors[key] = tensors[key].sort().values

    served = serve(folder := checkpoint("gptq-symmetric-act-order"))
    before = served.logits()
    succeeded, message = served.update(edited(folder, tmp_path / "a", tensors=put_in_order))
    assert not succeeded
    assert "act-order" in message
    assert torch.equal(served.logits(), before)


@pytest.mark.parametrize("name", ["fp8", "nvfp4", "gptq-symmetric-act-order"])
def test_an_update_follows_a_release_of_memory(checkpoint, name):
    """The weights then hold anything, and are unpacked all the same."""
    served = serve(checkpoint(name))
    before = served.logits()
    for layer in served.linear_layers().values():
        for x in tensors_of(layer):
            x.untyped_storage().fill_(0x7F)
    assert served.update(checkpoint(name))[0]
    assert torch.equal(served.logits(), before)


def test_nothing_is_multiplied_in_the_middle_of_an_update(checkpoint):
    want = serve(checkpoint("int4", 1)).logits()
    served, tensors = serve(checkpoint("int4")), checkpoint("int4", 1) / "model.safetensors"
    updater = served.runner.weight_updater
    updater.begin_weight_update()
    assert updater.load_weights_from_distributed(list(load_file(tensors).items()))[0]
    with pytest.raises(RuntimeError, match="being updated"):
        served.logits()
    updater.end_weight_update(run_post_load=False)
    assert torch.equal(served.logits(), want)


def test_tensors_that_are_refused_can_be_sent_again(checkpoint):
    served = serve(checkpoint("mxfp4"))
    before, updater = served.logits(), served.runner.weight_updater
    key = "model.layers.1.self_attn.o_proj.weight_scale"
    scales = load_file(checkpoint("mxfp4") / "model.safetensors")[key]

    def send(tensor):
        updater.begin_weight_update()
        assert updater.load_weights_from_distributed([(key, tensor)])[0]
        return updater.end_weight_update(run_post_load=False)

    assert "neither NaN nor negative" in send(torch.full_like(scales, 0xFF))
    with pytest.raises(RuntimeError, match="The last update failed"):
        served.logits()
    assert send(scales) is None
    assert torch.equal(served.logits(), before)


def test_repacked_weights_are_neither_exported_nor_overwritten(checkpoint, tmp_path):
    runner = serve(checkpoint("int4")).runner
    with pytest.raises(RuntimeError, match="a layout that nothing can load"):
        runner.weight_exporter.save_sharded_model(str(tmp_path))
    assert not any(tmp_path.iterdir())
    succeeded, message = runner.weight_updater.update_weights_from_ipc(None)
    assert not succeeded
    assert "Octavo has repacked" in message
