"""Has transformers build and load a checkpoint's model, with proxies for quantised weights."""

import contextlib
import logging
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationMethod

from octavo._formats import reading
from octavo._formats.files import CPU
from octavo._formats.matrix import Matrix, rows_of, values
from octavo._formats.settings import read_json
from octavo._models import names, survey
from octavo._models.checkpoint import Checkpoint
from octavo._models.offers import Offers
from octavo._models.proxies import Sheet, is_transposed
from octavo._models.quantizer import Method, Quantizer
from octavo._models.recipe import Recipe
from octavo._models.slots import Slot, slots_in

Plan = Callable[[Any], Recipe | None]
"""From a model with no values yet, what is to be quantised."""

_METHOD = "octavo"
_OLD_BUFFERS = (r"rotary_emb\.inv_freq$", r"position_ids$")


class Intake:
    """`options` go to transformers. If `is_dry`, the model's other tensors have no values."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype | None = None,
        plan: Plan = lambda _: None,
        *,
        is_dry: bool = False,
        **options: Any,
    ) -> None:
        self.checkpoint, self._plan = checkpoint, plan
        self._offers = Offers(checkpoint, is_dry)
        self._state: dict[str, Any] = {}
        self.blanks: dict[str, Tensor] = {}
        """The model's tensors as it made them, with their shapes and types."""
        self.recipe: Recipe | None = None
        self.routes: dict[str, names.Route] = {}
        self.model, report = self._load(dtype, options)
        self._check(report)
        self._cast_renamed()
        self.unused = [self._offers.stored_key(key) for key in self._unused(report)]

    @property
    def deferred(self) -> Collection[str]:
        return self._offers.deferred

    def sheets(self, name: str) -> list[Sheet]:
        """Those that one of the model's tensors is made from, if it has a proxy."""
        if name not in self.deferred:
            return []
        return self._offers.catalogue.sheets(self._proxy(name))

    def element_size(self, name: str) -> float | None:
        """The bytes for each of a tensor's values, if it is to be quantised."""
        if self.recipe is not None and name.rpartition(".")[0] in self.recipe.modules:
            return 1 if self.recipe.format in ("fp8", "int8") else 5 / 8
        return self._offers.element_sizes.get(name)

    def read(self, slot: Slot, device: torch.device) -> Matrix:
        name = slot.parameter_name
        proxy, blank = self._proxy(name), self.blanks[name]
        if name not in self.deferred:
            return slot.part_of(proxy).to(device)
        catalogue, whole = self._offers.catalogue, slot.whole_in(proxy)
        n, k = slot.part_of(blank).shape
        if slot.parts > 1 and is_transposed(whole):
            matrix = self._shaped(name, whole, catalogue.matrix(whole, device), slot.parts * n, k)
            return rows_of(matrix, torch.arange(n) + slot.part * n)
        part = whole.chunk(slot.parts)[slot.part]
        return self._shaped(name, part, catalogue.matrix(part, device, (n, k)), n, k)

    def values(self, name: str, device: torch.device) -> Tensor:
        """Those of a tensor that has a proxy, in the type that transformers would have given it."""
        blank = self.blanks[name]
        module, _, parameter = name.rpartition(".")
        result = torch.empty(blank.shape, dtype=self._dtype(name), device=device)
        for expert in range(len(blank)) if blank.dim() == 3 else [None]:
            slot = Slot(module, parameter, False, expert)
            slot.whole_in(result).copy_(values(self.read(slot, device)))
        return result

    def check_shapes(self) -> None:
        """Reads every weight that has a proxy."""
        for name in sorted(self.deferred):
            module, _, own = name.rpartition(".")
            is_transposed = survey.is_transposed(self.model.get_submodule(module))
            blank = self.blanks[name]
            slots = [Slot(module, own, is_transposed)]
            for slot in (
                slots_in(module, own, len(blank), is_transposed) if blank.dim() > 2 else slots
            ):
                self.read(slot, CPU)

    def warn_of_unused(self) -> None:
        if self.unused:
            path, listed = self.checkpoint.config_path, survey.some_of(self.unused)
            warnings.warn(f"{path}: the model has no place for {listed}", stacklevel=3)

    def _proxy(self, name: str) -> Tensor:
        proxy: Tensor = self.model.get_parameter_or_buffer(name)
        return proxy

    def _dtype(self, name: str) -> torch.dtype:
        plan = self.model._get_dtype_plan(self.model.config.dtype)
        planned = (plan[each] for each in plan if re.search(each.replace("*", ".*"), name))
        return next(planned, self.blanks[name].dtype)

    def _cast_renamed(self) -> None:
        """transformers 5.17 leaves a quantised model's renamed tensors in their stored types.

        One that has the model's type keeps it, even if it is listed to be fp32. That loses nothing,
        and that release cannot run DeepSeek-V4 in 16 bits with its norms in fp32.
        """
        for name, tensor in (*self.model.named_parameters(), *self.model.named_buffers()):
            if tensor.is_floating_point() and tensor.dtype != self.blanks.get(name, tensor).dtype:
                tensor.data = tensor.data.to(self._dtype(name))

    def _shaped(self, name: str, proxy: Tensor, matrix: Matrix, *shape: int) -> Matrix:
        if tuple(matrix.shape) != shape:
            key = self._offers.catalogue.sheets(proxy)[0].key
            expected = f"shape {list(shape)} as the config implies, got {list(matrix.shape)}"
            raise self.checkpoint.files.refusal(key, expected)
        return matrix

    def _load(self, dtype: torch.dtype | None, options: dict[str, Any]) -> tuple[Any, Any]:
        model_class, config = self.checkpoint.model_config()
        if (path := self.checkpoint.folder / "generation_config.json").exists():
            options["generation_config"] = GenerationConfig.from_dict(read_json(path))
        try:
            with _without_report():
                loaded: tuple[Any, Any] = model_class.from_pretrained(
                    None, config=config, state_dict=self._state, quantization_config=_Hooks(self),
                    dtype=dtype or config.dtype or torch.bfloat16, use_kernels=False,
                    ignore_mismatched_sizes=True, output_loading_info=True, **options,
                )  # fmt: skip
        except Exception as error:
            if not self.blanks and not any(name in str(error) for name in options):
                # Models check their settings in every way, or not at all.
                raise self.checkpoint.refusal_of_settings(error) from error
            raise
        return loaded

    def _offer(self, model: Any, conversions: Sequence[Any]) -> list[Any]:
        self.blanks = model.state_dict()
        self.recipe = self._plan(model)
        chosen = self.recipe.modules if self.recipe else {}
        wanted = {f"{x}.{y}" for x, module in chosen.items() for y in survey.weight_names(module)}
        conversions = names.with_experts_one_by_one(model, conversions)
        route = partial(names.routes, model, self.blanks, conversions)
        self._offers.pair_strays(route)
        self.routes = route(self._offers.keys)
        self._state.update(self._offers.state_dict(model, self.blanks, self.routes, wanted))
        return conversions

    def _check(self, report: dict[str, Any]) -> None:
        files = self.checkpoint.files
        keys = {
            x: self._offers.stored_key(key)
            for key, each in self.routes.items()
            for x in each.targets
        }
        wrong = [(name, got) for name, got, _ in report["mismatched_keys"]]
        for name in keys:
            tensor, blank = self._proxy(name), self.blanks[name]
            if name in self.deferred:
                if tensor.shape[:-2] != blank.shape[:-2] or min(tensor.shape[-2:]) > 1:
                    wrong.append((name, tensor.shape[:-2] + blank.shape[-2:]))
            # transformers 5.17 checks no shape in a quantised model. A tie can bring a proxy.
            elif tensor.is_floating_point() and tensor.shape != blank.shape:
                wrong.append((name, tensor.shape))
        for name, got in sorted(wrong)[:1]:
            expected = f"shape {list(self.blanks[name].shape)} as the config implies"
            raise files.refusal(keys[name], f"{expected}, got {list(got)}")
        never_saved = tuple(self.model._keys_to_ignore_on_save or ())
        for name in sorted(report["missing_keys"]):
            if not name.endswith(never_saved):
                raise files.refusal(name, "this tensor, but it is missing")

    def _unused(self, report: dict[str, Any]) -> list[str]:
        """Nor are those that the model itself says it can do without."""
        ignored = [*(self.model._keys_to_ignore_on_load_unexpected or ()), *_OLD_BUFFERS]
        return [
            key
            for key in (self._offers.keys if report["unexpected_keys"] else ())
            if key not in self.routes
            and not any(re.search(pattern, key) for pattern in ignored)
            and not reading.is_unneeded(self.checkpoint.files, key)
        ]


@register_quantization_config(_METHOD)
class _Hooks(Method):
    """transformers copies a model's config, and this with it. The intake must stay the same one."""

    def __init__(self, intake: Intake) -> None:
        super().__init__(_METHOD)
        self.intake = intake

    def __deepcopy__(self, _: object) -> "_Hooks":
        return self


@register_quantizer(_METHOD)
class _Loading(Quantizer):
    def __init__(self, quantization_config: _Hooks, **_: object) -> None:
        super().__init__(quantization_config, [])
        self._intake = quantization_config.intake

    def validate_environment(self, *_: object, device_map: Any = None, **__: object) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "device_map: expected devices that hold the whole model, as quantised layers "
                f"cannot be offloaded, got {', '.join(sorted(places))}"
            )

    def _process_model_before_weight_loading(self, model: Any, **_: object) -> None:
        self._model = model

    def update_weight_conversions(
        self, weight_conversions: Any, *_: object, **__: object
    ) -> list[Any]:
        """Only later releases of transformers pass the model too."""
        return self._intake._offer(self._model, weight_conversions)

    def param_needs_quantization(self, model: Any, param_name: str, **_: object) -> bool:
        """It lets a proxy's shape differ from its parameter's."""
        return param_name in self._intake.deferred

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self._intake.element_size(param_name) or param.element_size()

    def _convert_model_for_quantization(self, model: Any) -> None:
        """transformers can give Llama 4 a module for each expert, for files that store them so."""
        if any(".experts.0." in key for key in self._intake._offers.keys):
            splitting: Any = Quantizer(Method(QuantizationMethod.COMPRESSED_TENSORS), [])
            splitting._convert_model_for_quantization(model)


@contextlib.contextmanager
def _without_report() -> Iterator[None]:
    """transformers' table would show proxies' shapes, and call a missing tensor initialised."""
    logger = logging.getLogger("transformers.modeling_utils")

    def is_wanted(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage() or "CONVERSION" in record.getMessage()

    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)
