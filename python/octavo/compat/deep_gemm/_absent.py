"""What Octavo leaves out of DeepGEMM, and the errors that say why."""

import re
from collections.abc import Callable
from typing import NoReturn

_BLACKWELL = "is only for Blackwell"
_REFUSED = {
    r"k_grouped_\w+_gemm_\w+|m_grouped_\w+_gemm_nn_contiguous": "is only for training",
    r"bf16_gemm_t[nt]|per_channel_cast_to_fp8|batched_sy(rk|mm)": "is only for training",
    r"get_\w+_packed_ue8m0_tensor|(un)?pack_ue8m0_\w+_int|transform_ue4m3_\w+": _BLACKWELL,
    r"(m_grouped_)?fp4_gemm_\w+|per_token_cast_to_(nv)?fp4|\w+_(from|packed)_fp4": _BLACKWELL,
}
# Engines look for these to choose their path, so they must not seem to exist.
_HIDDEN = {
    r"\w*sparse_mqa_logits\w*|\w*mega_(mhc|gate)": _BLACKWELL,
    r"\w*mega_moe\w*|\w*Symm\w*Buffer": "moves tokens between GPUs, which Octavo leaves to engines",
}


def for_blackwell(what: str) -> NotImplementedError:
    return NotImplementedError(f"{what} {_BLACKWELL}, so Octavo does not provide it")


def refusal(module: str, name: str) -> Callable[..., NoReturn]:
    """A module's `__getattr__`."""
    for pattern, reason in (_HIDDEN | _REFUSED).items():
        if re.fullmatch(pattern, name):
            message = f"DeepGEMM's {name} {reason}, so Octavo does not provide it"
            if pattern in _HIDDEN:
                raise AttributeError(message)
            return _raising(message)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _raising(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(message)

    return refuse
