"""Makes transformers treat a model of Octavo's layers as it does any quantised one."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from octavo._formats.writing import Writer
from octavo._models import describe, names, saving
from octavo.nn._frozen import FrozenModule


class Method(QuantizationConfigMixin):
    def __init__(self, quant_method: Any) -> None:
        self.quant_method = quant_method

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


class Quantizer(HfQuantizer):
    def __init__(self, method: Method, conversions: Sequence[Any]) -> None:
        super().__init__(method, pre_quantized=True)
        self._conversions = conversions
        self.given_state: dict[str, Tensor] | None = None

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        """The config is written next, and must describe these tensors."""
        state, model.config.quantization_config = saving.checkpoint_of(
            model, self._conversions, self.given_state
        )
        return state, {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


def mark_converted(model: nn.Module, writer: Writer) -> None:
    """For the outermost of transformers' models within any module."""
    if not isinstance(model, PreTrainedModel):
        for child in model.children():
            mark_converted(child, writer)
    elif layers := _layers_in(model):
        mark_quantized(model, describe.config(model, writer, layers, {}, {}))


def mark_quantized(model: Any, config: dict[str, Any]) -> None:
    model.is_quantized, model.quantization_method = True, "octavo"
    model.config.quantization_config = config
    # transformers refuses these for a quantised model, but Octavo's layers take any cast.
    model.half, model.float = partial(nn.Module.half, model), partial(nn.Module.float, model)
    parts: list[Any] = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    for part in filter(_layers_in, parts):  # Each can be saved by itself.
        part.config._is_quantized = True
        part.hf_quantizer = Quantizer(Method("octavo"), names.conversions_for_saving(part))
        # The quantiser reverses them itself, and they must not run twice.
        part._weight_conversions = []
        part.save_pretrained = partial(_save_pretrained, part)


def _layers_in(model: nn.Module) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, each in modules if isinstance(each, FrozenModule)]


def _save_pretrained(model: Any, *arguments: Any, **options: Any) -> Any:
    """transformers does not pass a `state_dict` on to a quantiser."""
    save = partial(type(model).save_pretrained, model)
    given = inspect.signature(save).bind(*arguments, **options).arguments
    model.hf_quantizer.given_state = given.get("state_dict")
    try:
        return save(*arguments, **options)
    finally:
        model.hf_quantizer.given_state = None
