"""From the activation of one of vLLM's MoE layers to Octavo's gate."""

from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from octavo._engines.scope import DeclinedError
from octavo._moe.gate import Gate

_GPT_OSS_GATE, _GPT_OSS_LIMIT = Gate(layout="interleaved", alpha=1.702, up_offset=1.0), 7.0
_PLAIN_GATES = {
    MoEActivation.GELU_TANH: Gate("gelu_tanh"),
    MoEActivation.SILU_NO_MUL: Gate("silu", "ungated"),
    MoEActivation.GELU_TANH_NO_MUL: Gate("gelu_tanh", "ungated"),
    MoEActivation.RELU2_NO_MUL: Gate("relu2", "ungated"),
}


def gate_of(config: FusedMoEConfig) -> tuple[Gate, float | None]:
    """And its limit. vLLM's kernels disagree about a setting that the function has no use for."""
    function, limit = config.activation, config.swiglu_limit
    alpha = 1.0 if config.swiglu_alpha is None else config.swiglu_alpha
    offset = config.swiglu_beta or 0.0
    if function == MoEActivation.SWIGLUOAI:
        if (limit or _GPT_OSS_LIMIT) == _GPT_OSS_LIMIT and (alpha, offset) in ((1, 0), (1.702, 1)):
            return _GPT_OSS_GATE, _GPT_OSS_LIMIT
    elif function == MoEActivation.SWIGLUOAI_UNINTERLEAVE:
        return Gate(alpha=alpha, up_offset=offset), limit
    elif (alpha, offset) == (1, 0):
        if function == MoEActivation.SILU:
            return Gate(), limit
        if function == MoEActivation.SITU and limit is None:
            caps = config.activation_situ_beta, config.activation_situ_linear_beta
            return Gate(gate_cap=caps[0], up_cap=caps[1]), None
        if function in _PLAIN_GATES and limit is None:
            return _PLAIN_GATES[function], None
    raise DeclinedError(f"Octavo lacks the gate {function.value}, or these settings for it")
