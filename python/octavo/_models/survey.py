"""Which of a model's modules can be quantised, and which should be.

Classes come and go between releases of transformers, so modules are known by their attributes.
"""

import dis
import functools
import inspect
import itertools
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn
from torch.nn.utils import parametrize

ROUTER_NAMES = ("gate", "router", "shared_expert_gate")
_NAMES_SHOWN = 5


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is `[K, N]`."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: nn.Module) -> bool:
    """A subclass with a `forward` of its own may do anything. Falcon's is known to do the same."""
    kind = type(module)
    return kind.forward is nn.Linear.forward or kind.__name__ == "FalconLinear" or is_conv1d(module)


def holds_experts(name: str, module: nn.Module) -> bool:
    """In any layout."""
    return name.endswith(".experts") and next(module.parameters(recurse=False), None) is not None


def is_experts(module: nn.Module) -> bool:
    """Stacked experts that do nothing but two products, with or without biases, and a gate."""
    if not hasattr(module, "has_gate") or getattr(module, "has_post_expert_norm", False):
        return False
    names = {name for name, _ in module.named_parameters()}
    return names == {*weight_names(module), *bias_names(module)}


def has_usual_layout(experts: nn.Module) -> bool:
    """Other programs read no other once it is quantised, or only in one format."""
    is_concatenated = getattr(experts, "is_concatenated", True)
    return is_concatenated and not is_transposed(experts) and not bias_names(experts)


def is_transposed(module: nn.Module) -> bool:
    """Whether its weights are `[K, N]`."""
    return is_conv1d(module) or getattr(module, "is_transposed", False) is True


def weight_names(module: nn.Module) -> tuple[str, ...]:
    if is_linear(module):
        return ("weight",)
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def bias_names(experts: nn.Module) -> tuple[str, ...]:
    has_bias = getattr(experts, "has_bias", False)
    return tuple(f"{name}_bias" for name in weight_names(experts) if has_bias)


def some_of(names: Sequence[str]) -> str:
    """For a message."""
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def replaceable(model: nn.Module) -> dict[str, nn.Module]:
    """Each module that a quantised one can stand in for, under each of its names."""
    # A tied weight must stay one tensor.
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(False))
    return {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if name
        and (is_linear(module) or is_experts(module))
        and all(owners[id(each)] == 1 for each in module.parameters())
        and not _is_read_from_above(model, name)
    }


def worth_quantizing(model: nn.Module, skip: Sequence[str]) -> dict[str, nn.Module]:
    """Those that are neither heads, routers, tied to another module, nor skipped."""
    if isinstance(skip, str):
        raise TypeError("skip: expected a list of names, got one string")
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern in skip:
        if not any(_matches(name, [pattern]) for name in names):
            raise ValueError(f"skip: expected the names of modules, but none matches {pattern!r}")
    body = set(getattr(model, "base_model", model).modules())
    body.discard(getattr(model, "get_output_embeddings", lambda: None)())
    ties = getattr(model, "all_tied_weights_keys", None) or {}  # They are made after loading.
    tied = {name.rpartition(".")[0] for name in (*ties, *ties.values())}
    chosen = {
        name: module
        for name, module in replaceable(model).items()
        if module in body
        and (is_linear(module) or has_usual_layout(module))
        and name not in tied
        and not _is_router(model, name)
        and not _matches(name, skip)
    }
    for name, module in model.named_modules():
        is_usual = is_experts(module) and has_usual_layout(module)
        if holds_experts(name, module) and not is_usual and not _matches(name, skip):
            warnings.warn(
                f"{type(module).__name__} stays unquantised: Octavo does not quantise its layout",
                stacklevel=1,
            )
    if altered := [name for name, module in chosen.items() if _is_altered(module)]:
        warnings.warn(
            f"{some_of(altered)} stay unquantised: a quantised layer would lose their hooks, "
            "pruning, parametrisations or patched forward",
            stacklevel=1,
        )
    return {name: module for name, module in chosen.items() if not _is_altered(module)}


def _is_altered(module: nn.Module) -> bool:
    """accelerate patches `forward` to move inputs between devices, which a layer can take over."""
    forward = vars(module).get("_old_forward" if hasattr(module, "_hf_hook") else "forward")
    is_patched = forward is not None and forward != type(module).forward.__get__(module)
    has_hooks = bool(module._forward_hooks or module._forward_pre_hooks)
    return is_patched or has_hooks or parametrize.is_parametrized(module)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern matches any run of whole parts of a name, and may hold wildcards."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def _path_to(model: nn.Module, name: str) -> Iterator[tuple[nn.Module, str]]:
    """Each module above the named one, with the child that leads on."""
    for part in name.split("."):
        yield model, part
        model = model.get_submodule(part)


def _is_router(model: nn.Module, name: str) -> bool:
    return any(
        child in ROUTER_NAMES and hasattr(above, "experts")
        for above, child in _path_to(model, name)
    )


def _is_read_from_above(model: nn.Module, name: str) -> bool:
    kinds = {kind for above, _ in _path_to(model, name) for kind in type(above).__mro__}
    return any(name.rpartition(".")[2] in _weights_read_by(kind) for kind in kinds)


@functools.cache
def _weights_read_by(kind: type) -> set[str]:
    """The modules whose `weight` a class's methods reach for, rather than calling them."""
    children = set()
    for name, method in vars(kind).items():
        if inspect.isfunction(method) and not any(word in name for word in ("init", "reset")):
            steps = dis.get_instructions(inspect.unwrap(method))
            for first, second in itertools.pairwise(steps):
                if first.opname == second.opname == "LOAD_ATTR" and second.argval == "weight":
                    children.add(first.argval)
    return children
