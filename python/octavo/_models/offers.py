"""What transformers' loader is given for a checkpoint: proxies for some weights, and the rest."""

import functools
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo._formats import fp8
from octavo._formats.files import TensorFiles
from octavo._formats.matrix import Matrix, of_expert
from octavo._formats.source import FP8, Source
from octavo._models import survey
from octavo._models.checkpoint import Checkpoint
from octavo._models.names import Route
from octavo._models.proxies import Catalogue

_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")


class Offers:
    """`is_dry` gives the other tensors no values, so that only headers are read."""

    def __init__(self, checkpoint: Checkpoint, is_dry: bool) -> None:
        self._checkpoint, self._files, self._is_dry = checkpoint, checkpoint.files, is_dry
        self._sources: dict[str, Source] = {}
        self.keys: list[str] = []
        self._add(checkpoint.sources)
        self.catalogue = Catalogue()
        self.deferred: set[str] = set()
        """The model's tensors that get proxies."""
        self.element_sizes: dict[str, float] = {}
        """The bytes for each value of those that are quantised."""
        # Each expert of a stack, or of two that are joined, is asked for in turn.
        self._stack = functools.lru_cache(2)(lambda source, device: source.read(device))

    def pair_strays(self, route: Callable[[list[str]], Mapping[str, Route]]) -> None:
        """As it saves, transformers may rename or split FP8 codes, but not their scales."""
        plain, settings = (
            self._files.entries.keys() & self.keys - self._sources.keys(),
            self._checkpoint.settings,
        )
        scales = {x.removesuffix("_scale_inv"): x for x in plain if x.endswith("_scale_inv")}
        if not scales or not settings:
            return
        routes = route([*scales, *(x for x in plain if self._files.entries[x].dtype == FP8)])
        codes: dict[tuple[str, ...], list[str]] = {}
        for key in (key for key in routes if key not in scales):
            codes.setdefault(routes[key].targets, []).append(key)
        pairs = ((codes.get(routes[x].targets), scales[x]) for x in scales if x in routes)
        self._add([fp8.gathered(settings[0], self._files, keys, x) for keys, x in pairs if keys])

    def state_dict(
        self,
        model: Any,
        blanks: Mapping[str, Tensor],
        routes: Mapping[str, Route],
        wanted: Collection[str],
    ) -> dict[str, Any]:
        """Quantised weights get proxies, and so do the `wanted` ones and all that join either."""
        self._check_experts(routes)
        for key, route in routes.items():
            if key in self._sources or any(target in wanted for target in route.targets):
                self.deferred.update(route.targets)
        offered: dict[str, Any] = {}
        for key in self.keys:
            route = routes.get(key, Route(()))
            if key not in self._sources and any(
                blanks[x].is_floating_point() for x in route.targets
            ):
                self._check_is_float(key)
            if not self.deferred.intersection(route.targets):
                offered[key] = _Unread(self._files, self.stored_key(key), self._is_dry)
                continue
            proxy, shape = self._proxy(key)
            name = route.targets[0]
            if key in self._sources and self._sources[key].is_packed:
                owner = model.get_submodule(name.rpartition(".")[0])
                if survey.is_transposed(owner) and route.pattern is None:
                    proxy = proxy.mT
            if route.may_transpose and shape == blanks[name].shape:
                proxy = proxy.mT  # A proxy never has that shape, and will be turned back.
            offered[key] = proxy
            if source := self._sources.get(key):
                entries = (self._files.entries[each] for each in source.keys)
                size = sum(math.prod(each.shape) * each.dtype.itemsize for each in entries)
                self.element_sizes |= dict.fromkeys(route.targets, size / math.prod(shape))
        return offered

    def stored_key(self, key: str) -> str:
        return self._sources[key].keys[0] if key in self._sources else key

    def _add(self, sources: Iterable[Source]) -> None:
        self._sources |= {source.name: source for source in sources}
        taken = {key for source in self._sources.values() for key in source.keys}
        self.keys = [*self._sources, *(key for key in self._files.entries if key not in taken)]

    def _proxy(self, key: str) -> tuple[Tensor, tuple[int, ...]]:
        source = self._sources.get(key)
        shape = source.shape if source else self._files.expect_matrix(key, ()).shape
        read, inputs = partial(self._read, key, source), source.input_format if source else None
        return self.catalogue.proxy_of(
            self.stored_key(key), shape, read, inputs, bool(source)
        ), shape

    def _read(
        self, key: str, source: Source | None, expert: int | None, device: torch.device
    ) -> Matrix:
        if expert is None:
            return source.read(device) if source else self._files.read(key, device)
        if source:
            return of_expert(self._stack(source, device), expert)
        return self._files.read_expert(key, expert, device)

    def _check_is_float(self, key: str) -> None:
        dtype = self._files.entries[key].dtype
        if dtype.is_floating_point and dtype.itemsize > 1:
            return
        if self._checkpoint.settings and dtype.itemsize == 1:
            raise self._files.refusal(
                key, f"its scales in {key}_scale_inv or _scale, but they are missing"
            )
        hint = "" if self._checkpoint.settings else ", and config.json has no quantization_config"
        raise self._files.refusal(key, f"floating-point values, got {dtype}{hint}")

    def _check_experts(self, routes: Mapping[str, Route]) -> None:
        """transformers stacks whichever experts it finds, and would not say which is amiss."""
        kinds: dict[tuple[str, ...], dict[str, dict[int, str]]] = {}
        for key, route in routes.items():
            if route.stacks_experts and (number := _EXPERT.search(key)):
                kind = kinds.setdefault(route.targets, {}).setdefault(_EXPERT.sub("{}", key), {})
                kind[int(number[0])] = key
        for stack in kinds.values():
            some = next(iter(next(iter(stack.values())).values()))
            if len(stack) < routes[some].sources:
                raise self._files.refusal(
                    self.stored_key(some), "both gate and up, but one is missing"
                )
            count = 1 + max(max(kind) for kind in stack.values())
            for name, kind in stack.items():
                first = self._shape(kind[min(kind)])
                for expert in range(count):
                    key = kind.get(expert) or name.replace("{}", str(expert))
                    if (shape := self._shape(key)) != first:
                        expected = f"shape {list(first)} as other experts have, got {list(shape)}"
                        raise self._files.refusal(self.stored_key(key), expected)

    def _shape(self, key: str) -> tuple[int, ...]:
        return self._sources[key].shape if key in self._sources else self._files.expect(key).shape


class _Unread:
    """As much of a slice of a safetensors file as transformers uses."""

    def __init__(self, files: TensorFiles, key: str, is_dry: bool) -> None:
        self._files, self._key, self._is_dry = files, key, is_dry

    def is_floating_point(self) -> bool:
        return self._files.entries[self._key].dtype.is_floating_point

    def __getitem__(self, _: object) -> "_Unread":
        return self

    def to(self, device: Any, dtype: torch.dtype | None) -> Tensor:
        if not self._is_dry:
            return self._files.read(self._key).to(device=device, dtype=dtype)
        entry = self._files.entries[self._key]
        return torch.empty(entry.shape, dtype=dtype or entry.dtype, device="meta")
