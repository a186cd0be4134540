"""The devices that Octavo can use."""

import torch

from octavo import _native

OLDEST_ARCHITECTURE = (8, 0)


def why_unusable(index: int) -> str | None:
    """What keeps Octavo off this GPU, if anything does."""
    if not _native.ops.has_cuda():
        return "this build of Octavo is CPU-only"
    if torch.cuda.get_device_capability(index) < OLDEST_ARCHITECTURE:
        return "Octavo needs sm80 or later"
    return None


def best_device() -> torch.device:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    usable = [index for index in gpus if why_unusable(index) is None]
    if not usable:
        return torch.device("cpu")
    index = max(usable, key=lambda gpu: torch.cuda.get_device_capability(gpu) == (9, 0))
    return torch.device("cuda", index)
