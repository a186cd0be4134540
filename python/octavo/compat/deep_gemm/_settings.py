"""Settings for all of this package's calls, in every thread."""

from dataclasses import dataclass

import torch

from octavo._arguments import check_count

BLOCK = 128


@dataclass
class _Settings:
    num_sms: int = 0
    alignment: int = BLOCK
    batch_invariant: bool = False
    pdl: bool = True


settings = _Settings()


def set_num_sms(num_sms: int) -> None:
    """Caps the SMs. 0 lifts the cap."""
    check_count("num_sms", num_sms)
    settings.num_sms = num_sms


def get_num_sms() -> int:
    """The cap, or else the current GPU's count. 0 with neither."""
    if settings.num_sms or not torch.cuda.is_available():
        return settings.num_sms
    return int(torch.cuda.get_device_properties().multi_processor_count)


def set_batch_invariant(enabled: bool) -> None:
    """Makes a row's bits independent of the other rows and of their number."""
    settings.batch_invariant = bool(enabled)


def get_batch_invariant() -> bool:
    return settings.batch_invariant


def set_pdl(enabled: bool) -> None:
    """Only `get_pdl` sees this. Octavo's launches overlap wherever that is safe."""
    settings.pdl = bool(enabled)


def get_pdl() -> bool:
    return settings.pdl
