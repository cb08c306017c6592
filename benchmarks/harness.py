"""Time one contestant in a process of its own. Only the standard library is used, so a peer's Python can run it."""

import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def measure(run: Callable[[], dict[str, float] | None], *, repeat: bool = True) -> None:
    """Print what `run` returns, with the seconds of its `first` call and its `repeat`, and the process's `peak_gb`."""
    began = time.perf_counter()
    result = (run() or {}) | {"first": time.perf_counter() - began, "peak_gb": peak_gb()}
    if repeat:
        began = time.perf_counter()
        run()
        result["repeat"] = time.perf_counter() - began
    print(json.dumps(result))


def peak_gb() -> float:
    # ru_maxrss would also count the parent's memory at the fork.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def in_fresh_process(*arguments: Any, runs: int = 1, python: str = sys.executable) -> dict[str, float]:
    """The median, over `runs` processes, of what a script that ends with `measure` prints."""
    command = [python, *map(str, arguments)]
    outputs = [subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout for _ in range(runs)]
    results = [json.loads(output.splitlines()[-1]) for output in outputs]
    return {key: statistics.median(result[key] for result in results) for key in results[0]}
