"""Gives freed memory back to the system as weights stream through.

Each matrix leaves a small result between large temporaries. glibc reuses such holes poorly, and a
process that quantises a model would grow to the size of the unquantised one.
"""

import ctypes

_BYTES_BETWEEN_TRIMS = 1 << 25
_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)  # Only glibc has it.


class Heap:
    def __init__(self) -> None:
        self._bytes = 0

    def count(self, bytes_read: int) -> None:
        self._bytes += bytes_read
        if self._bytes >= _BYTES_BETWEEN_TRIMS:
            self._bytes = 0
            _trim(0)
