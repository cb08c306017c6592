"""One family at one scale, in this process. Each call's timing is printed as a line of JSON."""

import contextlib
import io
import json
import re
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
import pandas as pd
import psutil

import structural

from ..harness import peak_gb
from . import FAMILIES
from .report import Timing

Call = Callable[[], Any]


@dataclass
class Clock:
    family: str
    scale: float
    folder: str
    through: list[str]
    calls: str
    repeat_under: float

    def size(self, usual: int) -> int:
        return max(1, round(usual * self.scale))

    def study(self, text: str, table: pd.DataFrame | None = None) -> None:
        """Leave a study for `structural run`, with `table` as data.csv. A family does this before its other calls."""
        if "run" in self.through:
            (Path(self.folder) / "study.toml").write_text(text)
            if table is not None:
                table.to_csv(Path(self.folder) / "data.csv", index=False)

    def time(self, name: str, call: Call, growth: float = 1) -> Any:
        """Time a call whose result later calls need."""
        if "python" not in self.through:
            sys.exit()
        timing, result = Timing(self.family, self.scale, name, growth), None
        # Linux lets a process forget its peak. Elsewhere the peak is the highest so far.
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
        resident = psutil.Process().memory_info().rss / 1e9
        while timing.wants_another(self.repeat_under if re.search(self.calls, name) else 0):
            result, wall, cpu = None, time.perf_counter(), time.process_time()
            result = call()
            timing.wall.append(time.perf_counter() - wall)
            timing.cpu.append(time.process_time() - cpu)
        timing.peak_gb, timing.added_gb = peak_gb(), max(0, peak_gb() - resident)
        timing.device_gb = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e9
        print(timing.to_json(), flush=True)
        return result

    def fit(self, name: str, call: Call, growth: float = 1) -> Any:
        """Time a fit with its summary, and then its diagnostics, draws, plot, saving and loading."""
        fit, path = self.time(name, lambda: _summarised(call()), growth), Path(self.folder) / "fit.structural"
        uses = {"diagnostics": fit.diagnostics, "plot": lambda: _drawn(fit.plot())}
        uses |= {"idata": lambda: fit.idata} if hasattr(type(fit), "idata") else {}
        uses |= {"save": lambda: structural.save(fit, path), "load": lambda: structural.load(path, **_own_model(fit))}
        self.each({f"{name}: {use}": _unseen(call) for use, call in uses.items()}, growth)
        return fit

    def each(self, calls: Mapping[str, Call], growth: float = 1) -> None:
        """Time each call with its summary, and then its plot. A failure is reported, and stops no other call."""
        for name, call in calls.items():
            if not re.search(self.calls, name):
                continue
            try:
                result = self.time(name, lambda call=call: _summarised(call()), growth)
            except Exception as error:
                print(Timing(self.family, self.scale, name, error=repr(error)[:300]).to_json(), flush=True)
                continue
            if hasattr(result, "summary"):
                self.each({f"{name}: its plot": result.plot}, growth)


def _summarised(result: Any) -> Any:
    """Intervals are computed, and figures are drawn, only when they are asked for."""
    if hasattr(result, "summary"):
        result.summary()
    return _drawn(result) if hasattr(result, "savefig") else result


def _drawn(figure: Any) -> None:
    from matplotlib import pyplot

    figure.savefig(io.BytesIO(), format="png")
    pyplot.close(figure)


def _unseen(call: Call) -> Call:
    def run() -> None:
        call()

    return run


def _own_model(fit: Any) -> dict[str, Any]:
    """A function of the user's is never saved."""
    return {"model": fit.model} if callable(getattr(fit, "model", None)) else {}


if __name__ == "__main__":
    warnings.simplefilter("ignore", structural.StructuralWarning)
    clock = Clock(**json.loads(sys.argv[1]))
    getattr(import_module(f"{__package__}.{FAMILIES[clock.family]}"), clock.family)(clock)
