"""Simulate units that follow a policy."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from structural.dynamic.laws import Rows
from structural.dynamic.specification import Specification


class Cohort(NamedTuple):
    """Each unit's type, its first state and period, and how many periods it is followed."""

    types: np.ndarray
    states: np.ndarray
    periods: np.ndarray
    lengths: np.ndarray


def simulate_paths(
    rows: Rows, policy: np.ndarray, estimated: np.ndarray, cohort: Cohort, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The state and the action of every row, unit after unit, under `policy[type, period, action, state]`."""
    states, actions = np.zeros((2, cohort.lengths.sum()), np.int32)
    running = np.append(0.0, np.cumsum(rows.probabilities(estimated)))
    # With the longest histories first, those still going are always a leading slice.
    order = np.argsort(-cohort.lengths, kind="stable")
    types, state, period, lengths = (part[order] for part in cohort)
    firsts, going = (
        (np.cumsum(cohort.lengths) - cohort.lengths)[order],
        np.searchsorted(-lengths, -np.arange(lengths[0])),
    )
    for step, count in enumerate(going):
        state, noise = state[:count], rng.random((2, count))
        now = period[:count] + step if policy.shape[1] > 1 else 0
        action = pick(policy[types[:count], now, :, state], noise[0])
        states[firsts[:count] + step], actions[firsts[:count] + step] = state, action
        row = rows.row_of[action, state]
        first, end = rows.starts[row], rows.starts[row + 1]
        entry = np.searchsorted(running, running[first] + noise[1] * (running[end] - running[first]), side="right") - 1
        state = rows.targets[np.minimum(entry, end - 1)]
    return states, actions


def pick(probabilities: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """A position along the last axis, for each uniform number."""
    running = np.cumsum(probabilities, axis=-1)
    return (uniforms[..., None] * running[..., -1:] >= running).sum(axis=-1)


def panel_frame(specification: Specification, cohort: Cohort, states: np.ndarray, actions: np.ndarray) -> pd.DataFrame:
    grid, lengths = specification.grid, cohort.lengths
    units, firsts = np.repeat(np.arange(lengths.size), lengths), cohort.periods + (specification.periods or (0,))[0]
    columns = {"unit": units, "period": np.arange(units.size) + (firsts - np.cumsum(lengths) + lengths)[units]}
    columns |= {name: values[states] for name, values in grid.columns.items()}
    types = {"type": cohort.types[units]} if specification.layout.types > 1 else {}
    return pd.DataFrame(columns | {"action": pd.Index(grid.actions)[actions]} | types)


def panel_statistics(
    specification: Specification, states: np.ndarray, actions: np.ndarray, firsts: np.ndarray
) -> pd.Series:
    """What a predictive check compares: how often each action is taken and in which states, and how units differ."""
    grid, count = specification.grid, len(specification.grid.actions)
    cells = np.bincount(actions * np.int64(grid.size) + states, minlength=count * grid.size).reshape(count, -1)
    taken, statistics = cells.sum(axis=1), {}
    for index, action in enumerate(grid.actions):
        statistics[f"share of {action}"] = taken[index] / states.size
        for name, values in grid.numeric_columns.items():
            statistics[f"mean {name} at {action}"] = cells[index] @ values / taken[index] if taken[index] else np.nan
    repeats = np.delete(actions[1:] == actions[:-1], firsts[1:] - 1)
    by_unit = np.add.reduceat(actions == 0, firsts, dtype=float) / np.diff(firsts, append=states.size)
    statistics["share of actions repeated"] = repeats.mean() if repeats.size else np.nan
    statistics[f"spread over units of {grid.actions[0]}"] = by_unit.std()
    return pd.Series(statistics)
