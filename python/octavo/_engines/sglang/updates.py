"""Keeps a model from running while its repacked weights are in the checkpoint's form.

A check in the layers would not do, as a captured graph passes over it. SGLang itself runs no model
that has a `_weights_invalid_error`, and clears that when an update succeeds.
"""

from typing import Any

from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

from octavo._engines.sglang.method import is_taken

_stock_begin = WeightUpdater.begin_weight_update
_stock_end = WeightUpdater.end_weight_update
_stock_from_ipc = WeightUpdater.update_weights_from_ipc


def install() -> None:
    WeightUpdater.begin_weight_update = _begin
    WeightUpdater.end_weight_update = _end
    WeightUpdater.update_weights_from_ipc = _from_ipc


def _begin(updater: Any) -> None:
    if _has_repacked_weights(model := updater.get_model()):
        model._weights_invalid_error = (
            "Octavo's weights are being updated. Pause generation until end_weight_update()."
        )
    _stock_begin(updater)


def _end(updater: Any, **options: Any) -> Any:
    """Its caller expects a reason for a failure, and an exception would stop the engine."""
    try:
        return _stock_end(updater, **options)
    except ValueError as error:
        if not any(map(is_taken, (model := updater.get_model()).modules())):
            raise
        model._weights_invalid_error = f"The last update failed, so make another: {error}"
        return str(error)


def _from_ipc(updater: Any, request: Any) -> Any:
    """This way alone loads weights without first asking for the checkpoint's form."""
    if _has_repacked_weights(updater.get_model()):
        return False, "Octavo has repacked these weights. Update them from disk or from tensors."
    return _stock_from_ipc(updater, request)


def _has_repacked_weights(model: Any) -> bool:
    methods = (layer.quant_method for layer in filter(is_taken, model.modules()))
    return any(each.layout.spent for method in methods for each in method.held)
