"""Run each family at each scale in a fresh process, print every call, and flag those that outgrow their job."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from . import FAMILIES
from .report import HEADER, Timing, overview, too_steep


def main() -> None:
    options = parse()
    timings = [Timing(**json.loads(line)) for path in options.read for line in path.read_text().splitlines()]
    for family in [] if options.read else options.families or FAMILIES:
        for scale in options.scales:
            print(f"\n{family} x {scale:g}\n{HEADER}", flush=True)
            for timing in timings_of(family, scale, options):
                print(timing.line(), flush=True)
                timings.append(timing)
                if options.keep:
                    with options.keep.open("a") as file:
                        print(timing.to_json(), file=file)
    print("", *overview(timings), "", *too_steep(timings, options.cpu), sep="\n")
    if failed := [f"{timing.family} x {timing.scale:g}: {timing.call}" for timing in timings if timing.error]:
        sys.exit("\n  ".join(["Failed:", *failed]))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"by default all: {', '.join(FAMILIES)}")
    parser.add_argument("--scales", nargs="+", type=float, default=[1, 10], help="multiples of the usual size")
    parser.add_argument("--through", nargs="+", choices=["python", "run"], default=["python", "run"])
    parser.add_argument("--calls", default="", help="only calls that match this regular expression, and what they need")
    parser.add_argument("--repeat-under", type=float, default=float("inf"), help="seconds; slower calls run once")
    parser.add_argument("--cpu", action="store_true", help="judge growth by CPU time, for a busy machine")
    parser.add_argument("--keep", type=Path, help="append the timings to this file of JSON lines")
    parser.add_argument("--read", nargs="+", type=Path, default=[], help="report on kept timings, and run nothing")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"no family is named {', '.join(unknown)}. Choose among {', '.join(FAMILIES)}.")
    return options


def timings_of(family: str, scale: float, options: argparse.Namespace) -> Iterator[Timing]:
    with tempfile.TemporaryDirectory() as folder:
        job = {"family": family, "scale": scale, "folder": folder}
        job |= {name: getattr(options, name) for name in ("through", "calls", "repeat_under")}
        command = [sys.executable, "-m", f"{__package__}.clock", json.dumps(job)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as process:
            yield from (Timing(**json.loads(line)) for line in process.stdout)
        if process.returncode:
            yield Timing(family, scale, "the remaining calls", error=f"exit status {process.returncode}")
        if (study := Path(folder) / "study.toml").exists():
            yield run_study(Timing(family, scale, "structural run"), study, options.repeat_under)


def run_study(timing: Timing, study: Path, repeat_under: float) -> Timing:
    """The first run finds an empty compilation cache, and the repeat finds what the first one left."""
    command = [sys.executable, "-m", "structural", "run", study, "--out", study.parent / "results"]
    variables = {"JAX_COMPILATION_CACHE_DIR": str(study.parent / "cache")} | environment()
    while timing.wants_another(repeat_under):
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=variables) as process:
            complaints = process.stderr.read().decode()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            timing.error = complaints.strip()[-300:] or f"wait status {status}"
            break
        timing.wall.append(time.perf_counter() - began)
        timing.cpu.append(usage.ru_utime + usage.ru_stime)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        timing.peak_gb = timing.added_gb = max(timing.peak_gb, peak)
    return timing


def environment() -> dict[str, str]:
    return os.environ | {"TQDM_DISABLE": "1", "MPLBACKEND": "agg"}


if __name__ == "__main__":
    main()
