"""Layers keep a 4-bit weight's records in buffers, but save and load only its stored form."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from octavo._four_bit.records import TENSORS, Layout, Repacked
from octavo._weight import FourBitWeight, Weight

# What follows the weight's name in a state dict. The global scale multiplies, as ModelOpt's does.
SUFFIXES = {
    "codes": "",
    "scales": "_scale",
    "zeros": "_zeros",
    "global_scale": "_scale_2",
    "g_idx": "_g_idx",
}


class RepackedModule(torch.nn.Module):
    """Holds any number of 4-bit weights, each under a name."""

    _layouts: Mapping[str, Layout] = MappingProxyType({})

    def _hold_repacked(self, name: str, weight: FourBitWeight) -> None:
        self._layouts = {**self._layouts, name: weight.repacked.layout}
        for part, tensor in weight.repacked.tensors().items():
            self.register_buffer(f"_{name}_{part}", tensor, persistent=False)

    def _repacked(self, name: str) -> FourBitWeight:
        tensors: list[Any] = [self._buffers[f"_{name}_{part}"] for part in TENSORS]
        return FourBitWeight.over(Repacked(self._layouts[name], *tensors))

    def _saved_buffers(self) -> dict[str, Tensor]:
        named = self.named_buffers(recurse=False)
        return {name: each for name, each in named if name not in self._non_persistent_buffers_set}

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._layouts:
            for part, tensor in self._repacked(name).stored().tensors().items():
                destination[prefix + name + SUFFIXES[part]] = tensor

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, _strict, missing, *_ = rest
        for name in self._layouts:
            keys = {part: prefix + name + suffix for part, suffix in SUFFIXES.items()}
            given = {part: state_dict.pop(key) for part, key in keys.items() if key in state_dict}
            absent = [part for part in _parts_of(self._repacked(name)) if part not in given]
            missing += [keys[part] for part in absent]
            if not given:
                continue
            try:
                self._load(name, given, absent, metadata.get("assign_to_params_buffers", False))
            except (TypeError, ValueError) as error:
                raise type(error)(f"{prefix}{name}: {error}") from None
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _load(self, name: str, given: dict[str, Any], absent: list[str], assign: bool) -> None:
        """In place where it can be, so that a captured graph multiplies the new weights."""
        old = self._repacked(name)
        if not assign:
            given = {
                part: x.to(old.device) if isinstance(x, Tensor) else x for part, x in given.items()
            }
        kept = {part: getattr(old, part) for part in absent}
        new = Weight(old.format, **given, **kept, block=old.block, shape=old.shape)
        assert isinstance(new, FourBitWeight)
        in_place = not assign and old.repacked.is_like(new.repacked)
        self._hold_repacked(
            name, FourBitWeight.over(old.repacked.copy_(new.repacked)) if in_place else new
        )

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        own = {f"_{name}_{part}" for name in self._layouts for part in TENSORS}
        state["_buffers"] = {key: x for key, x in self._buffers.items() if key not in own}
        state["_weights"] = {name: self._repacked(name) for name in state.pop("_layouts", ())}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        weights = state.pop("_weights", {})
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name, weight in weights.items():
            self._hold_repacked(name, weight)


def _parts_of(weight: FourBitWeight) -> list[str]:
    repacked = weight.repacked
    optional = {
        "zeros": repacked.layout.has_zeros,
        "global_scale": repacked.global_scale is not None,
        "g_idx": repacked.g_idx is not None,
    }
    return [part for part in SUFFIXES if optional.get(part, True)]
