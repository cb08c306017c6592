"""Independent pieces of compiled work, spread over the machine's cores."""

import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from tqdm import tqdm

from structural.numerics.precision import in_float64

Item = TypeVar("Item")
Value = TypeVar("Value")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool per process: a forked child inherits the object but not its threads."""
    return ThreadPoolExecutor(cores(), thread_name_prefix="structural")


def map_threads(function: Callable[[Item], Value], items: Iterable[Item], bar: tqdm | None = None) -> list[Value]:
    """`function` of each item, in order. Ctrl-C drops the items that have not started.

    `function` may call compiled programs but must not trace a NumPyro model, whose handler stack is global,
    nor call `map_threads` again.
    """
    items = list(items)
    work = in_float64(function)
    results = []
    for result in map(work, items) if len(items) == 1 else _pool(os.getpid()).map(work, items):
        results.append(result)
        if bar is not None:
            bar.update()
    return results


def progress_bar(description: str, total: int | None, enabled: bool = True) -> tqdm:
    """A bar that appears only once the work has proved long, and leaves nothing behind."""
    # A log file keeps every redraw.
    interval = 0.2 if sys.stderr.isatty() else 2.0
    # Left unsaid, `disable` follows tqdm's TQDM_DISABLE variable.
    silenced = {} if enabled else {"disable": True}
    return tqdm(desc=description, total=total, delay=2.0, leave=False, mininterval=interval, **silenced)
