"""A model that reads a replaced module's weight gets codes, and must not take them for values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_PRODUCTS = {
    "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "addmm", "addmv", "baddbmm", "linear",
    "einsum", "tensordot", "embedding", "conv1d", "conv2d", "_grouped_mm", "grouped_mm",
}  # fmt: skip


class Unscaled(Tensor):
    """Codes, through any casts and views, until they meet another tensor such as their scales."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in _PRODUCTS:
            raise RuntimeError(
                "weight: expected a call to its quantised layer, but the model multiplies the "
                "codes as if they were values; leave that layer unquantised with `skip`"
            )
        others = (x for x in (*args, *(kwargs or {}).values()) if type(x) is not cls)
        if name in ("to", "type_as", "__getitem__") or not any(map(torch.is_tensor, others)):
            return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


class Codes:
    """An attribute for a layer's buffer of codes."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Any, _owner: type) -> Tensor:
        codes: Tensor | None = vars(layer).get("_buffers", {}).get(self._name) if layer else None
        if codes is None:
            raise AttributeError(self._name)
        return codes.as_subclass(Unscaled) if layer._stands_in else codes
