"""When glibc gives freed memory back to the system. With another C library, both calls do nothing."""

import ctypes

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX = -1, -2, -4


def keep_freed_memory() -> None:
    """Otherwise each layer's activations are unmapped when freed, and the next layer's faulted in page by page."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, size in ((M_MMAP_MAX, 0), (M_TOP_PAD, 2**26), (M_TRIM_THRESHOLD, 2**29)):
            mallopt(option, size)


def return_freed_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
