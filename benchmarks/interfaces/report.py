"""The timing of one call, and what is printed about many."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import pairwise

HEADER = f"  {'':48}{'first s':>9}{'repeat s':>9}{'CPU s':>9}{'CPU s':>9}{'peak GB':>9}{'added GB':>9}"
# Sorting and cache misses cost a little more per row on more rows.
_SLACK = 1.6
# Below these, a ratio is mostly noise.
_LEAST_SECONDS, _LEAST_GB = 0.05, 0.03


@dataclass
class Timing:
    """`wall` and `cpu` hold the first call's seconds, then the repeat's. The job's work is `scale ** growth`."""

    family: str
    scale: float
    call: str
    growth: float = 1
    wall: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)
    peak_gb: float = 0
    added_gb: float = 0
    device_gb: float = 0
    error: str = ""

    def wants_another(self, repeat_under: float) -> bool:
        return not self.wall or (len(self.wall) == 1 and self.wall[0] < repeat_under)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def line(self) -> str:
        if self.error:
            return f"  {self.call:48}FAILED: {self.error}"
        times = "".join("".join(f"{value:9.2f}" for value in pair).ljust(18) for pair in (self.wall, self.cpu))
        device = f"  device {self.device_gb:.2f} GB" if self.device_gb else ""
        return f"  {self.call:48}{times}{self.peak_gb:9.2f}{self.added_gb:9.2f}{device}"


def overview(timings: list[Timing]) -> Iterator[str]:
    """A Markdown row for each family and scale. Times are the first call's, then the repeat's."""
    yield "| Family | Scale | Calls | All of them | The slowest | `structural run` | Peak memory |"
    yield "| --- " * 7 + "|"
    for (family, scale), group in _grouped(timings, "family", "scale").items():
        calls = [timing for timing in group if timing.call != "structural run"]
        slowest = sorted(calls, key=lambda timing: timing.wall[0])[-1:]
        cells = [
            f"{family} | {scale:g} | {len(calls)} | {_seconds(calls)}",
            "".join(f"{timing.call}: " for timing in slowest) + _seconds(slowest),
            _seconds([timing for timing in group if timing not in calls]),
            f"{max(timing.peak_gb for timing in group):.1f} GB",
        ]
        yield f"| {' | '.join(cells)} |"


def too_steep(timings: list[Timing], by_cpu: bool) -> Iterator[str]:
    """The calls whose time or added memory rises, from one scale to the next, by more than their job does."""
    for (family, call), group in _grouped(timings, "family", "call").items():
        for small, large in pairwise(sorted(group, key=lambda timing: timing.scale)):
            job, last = (large.scale / small.scale) ** large.growth, min(len(small.wall), len(large.wall)) - 1
            before, after = ((timing.cpu if by_cpu else timing.wall)[last] for timing in (small, large))
            subject = f"GROWS TOO FAST: {family}, {call}, on a job {job:g} times as large:"
            if after > _SLACK * job * max(before, _LEAST_SECONDS):
                yield f"{subject} {before:.2f} s to {after:.2f} s"
            if large.added_gb > _SLACK * job * max(small.added_gb, _LEAST_GB):
                yield f"{subject} {small.added_gb:.2f} GB to {large.added_gb:.2f} GB"


def _grouped(timings: list[Timing], *keys: str) -> dict[tuple, list[Timing]]:
    """Of a call that was kept more than once, only its last timing counts."""
    groups: dict[tuple, list[Timing]] = {}
    for timing in {(timing.family, timing.scale, timing.call): timing for timing in timings}.values():
        if not timing.error:
            groups.setdefault(tuple(getattr(timing, key) for key in keys), []).append(timing)
    return groups


def _seconds(timings: list[Timing]) -> str:
    passes = zip(*(timing.wall for timing in timings), strict=False)
    return "; ".join(f"{sum(seconds):.1f} s" for seconds in passes)
