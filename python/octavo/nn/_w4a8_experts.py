"""Experts in QServe's format. They are held stacked, but its files name each matrix."""

from typing import Any

import torch
from torch import Tensor

from octavo._int4.layout import GROUP
from octavo._int4.slicing import int4_channels, int4_joined
from octavo._int4.weight import STORED_NAMES, Int4Weight, matrices_of, stack_of, tensors_of
from octavo._operands import AnyWeight
from octavo.nn._experts import QuantizedExperts


class W4A8Experts(QuantizedExperts):
    """Experts over two `Int4Weight` stacks, with the arguments of `QuantizedExperts`.

    Its state dict has the tensors of a `W4A8Linear` for each matrix, under `0.gate_proj`,
    `0.up_proj`, `0.down_proj` and so on. An interleaved gate and up stay one `gate_up_proj`.
    """

    _WEIGHT_TYPE = Int4Weight, "an Int4Weight"

    quantized: tuple[Int4Weight, Int4Weight]

    def _describe(self, name: str) -> str:
        return f"group_size={GROUP if self._stack(name).zeros is None else None}"

    def _hold(self, name: str, weight: AnyWeight) -> None:
        self._forms[name] = weight.shape
        for part in STORED_NAMES:
            self.register_buffer(f"_{name}_{part}", getattr(weight, part), persistent=False)

    def _stack(self, name: str) -> Int4Weight:
        tensors = {part: getattr(self, f"_{name}_{part}") for part in STORED_NAMES}
        return Int4Weight(**tensors, shape=self._forms[name], check=False)

    def _matrices(self, name: str) -> list[dict[str, Int4Weight]]:
        """Copies of each expert's, by their names in a state dict."""
        is_split = name == "gate_up_proj" and self.gate.layout == "halves"
        names, stack = ("gate_proj", "up_proj") if is_split else (name,), self._stack(name)
        channels = torch.arange(stack.shape[1], device=stack.device).chunk(len(names))
        return [
            {
                f"{expert}.{x}": int4_channels(matrix, rows)
                for x, rows in zip(names, channels, strict=True)
            }
            for expert, matrix in enumerate(matrices_of(stack))
        ]

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for expert in (each for name in self._names for each in self._matrices(name)):
            for own, matrix in expert.items():
                for part, tensor in tensors_of(matrix).items():
                    destination[f"{prefix}{own}.{STORED_NAMES[part]}"] = tensor

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, _strict, missing, *_ = rest
        assign = metadata.get("assign_to_params_buffers", False)

        def loaded(own: str, old: Int4Weight) -> Int4Weight:
            tensors = tensors_of(old)
            for part, kept in tensors.items():
                if (key := f"{prefix}{own}.{STORED_NAMES[part]}") in state_dict:
                    given: Tensor = state_dict.pop(key)
                    tensors[part] = given if assign else given.to(kept.device)
                else:
                    missing.append(key)
            try:
                return Int4Weight(**tensors, shape=old.shape)
            except ValueError as error:
                raise ValueError(f"{prefix}{own}.qweight: {error}") from None

        stacks = {
            name: stack_of(
                [int4_joined([loaded(*x) for x in each.items()]) for each in self._matrices(name)]
            )
            for name in self._names
        }
        for name, stack in stacks.items():
            if assign:
                self._hold(name, stack)
            else:  # In place, so that a captured graph multiplies the new weights.
                for part, tensor in tensors_of(self._stack(name)).items():
                    tensor.copy_(getattr(stack, part))
        super()._load_from_state_dict(state_dict, prefix, *rest)
