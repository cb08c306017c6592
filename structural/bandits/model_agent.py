"""Thompson sampling over a user's own NumPyro model."""

import copy
import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from structural.bandits.agent import Agent
from structural.bandits.core import Core
from structural.bandits.programs import CHAINS, ProgramCore, program_of
from structural.bandits.reading import require_number
from structural.errors import DataError, listing, require_count
from structural.inference.convergence import mixing
from structural.numerics.precision import in_float64
from structural.results.intervals import COLUMNS, quantiles, tails
from structural.results.result import Finding
from structural.storable import NOT_STORED, storable

# Looser than for a final fit: these chains are short, and the next refit carries them on.
_MAX_R_HAT, _MAX_DIVERGING = 1.1, 0.02


@storable
@dataclass(frozen=True, eq=False, repr=False)
class ModelTS(Agent):
    """Thompson sampling over any NumPyro model of the reward. The other arguments are those of `Agent`.

    Attributes:
        model: Called as `model(context, arm, reward)`, with a row of each for every past decision. `arm` holds the
            labels if they are numbers, such as prices, and else positions. The agent maximises the deterministic site
            `expected_reward`, or else the mean of the site that observes `reward`.
        batch: The model is refitted once this many new rewards have come,
        growth: and they are at least this share of those already fitted, which bounds the mean cost of a step.
        draws: Posterior draws. An arm's probability is the share of them in which it is the best.
    """

    _: KW_ONLY
    model: Callable[..., Any] | None = field(metadata=NOT_STORED)
    batch: int = 25
    growth: float = 0.1
    draws: int = 500

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row per parameter, as of the last refit: `estimate`, `std_error`, `lower`, `upper`, `r_hat` and `ess`."""
        sites = self.state["values"]
        names = [
            f"{name}[{', '.join(map(str, index))}]" if index else name
            for name, values in sites.items()
            for index in np.ndindex(values.shape[1:])
        ]
        draws = np.hstack([values.reshape(self.draws, -1) for values in sites.values()])
        r_hat, ess = mixing(draws.reshape(CHAINS, -1, len(names)))
        return pd.DataFrame(dict(zip(COLUMNS, _described(draws, level), strict=True)), names).assign(
            r_hat=r_hat, ess=ess
        )

    def predict(self, contexts: Any = 1, level: float = 0.95) -> pd.DataFrame:
        """A row per context and arm: the expected reward's `estimate`, `std_error`, `lower` and `upper`."""
        matrix = self._read(contexts, None)[0]
        columns = np.empty((len(COLUMNS), len(matrix), len(self.labels)))
        for part in self._parts(len(matrix)):
            columns[:, part] = _described(self._program_core.expected(self.state, matrix[part]).swapaxes(0, 1), level)
        return self._by_context_and_arm(columns, contexts)

    def refit(self) -> None:
        """Bring the posterior up to date now, without waiting for a full batch."""
        with self.memory.lock:
            if self.state["counts"].any():
                self.memory.state = self._program_core.refitted(self.state)

    def with_model(self, model: Callable[..., Any]) -> "ModelTS":
        """A loaded agent with its function again."""
        agent = dataclasses.replace(self, model=model, memory=copy.deepcopy(self.memory))
        program, state = agent._program_core.program, self.state
        if {site.name for site in program.sites} != set(state["values"]) or program.size != state["positions"].shape[1]:
            raise DataError(f"model= is not the agent's own model, whose unknowns are {listing(state['values'], 20)}.")
        return agent

    @property
    def _program_core(self) -> ProgramCore:
        assert isinstance(self.core, ProgramCore)
        return self.core

    @property
    def _floats_per_context(self) -> int:
        return len(self.labels) * self.draws

    @in_float64
    def _core(self, **sizes: Any) -> Core:
        if not callable(self.model):
            raise DataError(
                "model= must be a NumPyro function of (context, arm, reward). A function is never saved: give it to "
                "structural.load(path, model=...)."
            )
        require_count("batch", self.batch, 1)
        require_number("growth", self.growth, 0)
        require_count("draws", self.draws, 100)
        if self.draws % CHAINS:
            raise DataError(f"draws= is shared among {CHAINS} chains, so it must be a multiple of {CHAINS}.")
        values = tuple(range(len(self.labels))) if isinstance(self.labels[0], str) else self.labels
        program = program_of(self.model, sizes["features"], values)
        schedule: dict[str, Any] = {"batch": self.batch, "growth": self.growth, "draws": self.draws}
        return ProgramCore(**sizes, **schedule, floor=self.floor, program=program)

    def _groups(self) -> dict[str, xr.Dataset]:
        def variable(name: str, values: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
            axes = ("chain", "draw", *(f"{name}_dim_{axis}" for axis in range(values.ndim - 1)))
            return axes, values.reshape(CHAINS, -1, *values.shape[1:]).copy()

        posterior = xr.Dataset({name: variable(name, values) for name, values in self.state["values"].items()})
        return {
            "posterior": posterior,
            "sample_stats": xr.Dataset({"diverging": variable("", self.state["diverging"])}),
        }

    def _findings(self) -> list[Finding]:
        if not self.state["fitted"]:
            return [Finding("The model has not been fitted yet: these draws are from its prior.")]
        findings = [Finding(f"The last refit used {self.state['fitted']:,.0f} rewards.")]
        r_hat, diverging = self.summary()["r_hat"], self.state["diverging"].mean()
        if r_hat.isna().all() or r_hat.max() > _MAX_R_HAT or diverging > _MAX_DIVERGING:
            words = (
                f"The last refit did not converge (R-hat up to {r_hat.max():.3g}; {diverging:.0%} of steps diverged). "
                "Call refit(), raise draws=, or tighten the priors. The logged propensities are still exact."
            )
            findings.append(Finding(words, problem=True))
        return findings


def _described(draws: np.ndarray, level: float) -> tuple[np.ndarray, ...]:
    return draws.mean(axis=0), draws.std(axis=0, ddof=1), *quantiles(draws, tails(level))
