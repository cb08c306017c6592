"""Refuse a job that will not fit, before it is allocated."""

from pathlib import Path

import psutil

from structural.errors import DataError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_ALWAYS_FITS = 2**26


def available_bytes() -> int:
    available = int(psutil.virtual_memory().available)
    # Inside a container psutil reports the host's memory, and under `ulimit -v` more than may be used.
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        available = min(available, int(limit) - psutil.Process().memory_info().rss)
    if hasattr(psutil, "RLIMIT_AS") and (cap := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        available = min(available, cap - psutil.Process().memory_info().vms)
    return available


def require_memory(floats: float, what: str, remedy: str) -> None:
    """Raise a `DataError` if that many float64 numbers would take over 80% of the free memory."""
    needed = 8.0 * floats
    if needed > _ALWAYS_FITS and needed > 0.8 * (available := available_bytes()):
        raise DataError(
            f"{what} would need about {needed / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB is free. {remedy}"
        )
