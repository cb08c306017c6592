"""What every agent tells of itself: its log, its posterior and its checks."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from structural.bandits.arrays import State
from structural.bandits.memory import DISCARDED, REWARD, Memory, log_frame
from structural.bandits.reading import Layout
from structural.errors import DataError, listing
from structural.results import plots
from structural.results.inference_data import to_arviz
from structural.results.intervals import COLUMNS
from structural.results.result import Finding, Result
from structural.tables import logs

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class AgentReport(Result):
    """The side of an agent that only reads its memory."""

    memory: Memory
    keep_log: bool

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @property
    def labels(self) -> tuple[Any, ...]:
        return self.layout.labels

    @property
    def state(self) -> State:
        return self.memory.lend()

    @property
    def log(self) -> pd.DataFrame:
        """Rewarded decisions: `decision`, the features, `arm`, `reward`, `propensity`, `propensity[arm]`."""
        if not self.keep_log:
            raise DataError("This agent keeps no log. Make it with keep_log=True.")
        with self.memory.lock:
            return log_frame(self.memory.rows, self.layout)

    def has_seen(self, log: pd.DataFrame, rewards: np.ndarray) -> bool:
        """Whether the agent has learned from most of the table's rows."""
        if self.memory.has_seen(self.layout.contexts(log), rewards):
            return True
        # Rows that are much alike are known only by their decision numbers.
        if not self.keep_log or not {logs.DECISION, logs.PROPENSITY} <= set(log.columns):
            return False
        keys = [logs.DECISION, *self.layout.names, logs.PROPENSITY, logs.REWARD]
        own, given = (table[keys].astype(float).round(9) for table in (self.log, log.assign(reward=rewards)))
        return len(given.merge(own)) > 0.99 * len(log)

    @property
    def title(self) -> str:
        rewards, features = self.state["counts"].sum(), len(self.layout.names)
        name = "Balanced " * getattr(self, "balanced", False) + type(self).__name__
        return (
            f"{name} with {len(self.labels):,} arms and {features:,} features: posterior after {rewards:,.0f} rewards"
        )

    @property
    def findings(self) -> tuple[Finding, ...]:  # type: ignore[override]
        findings = [
            Finding(f"{self.memory.decisions:,} decisions were made; {len(self.memory.pending):,} are pending.")
        ]
        if unplayed := [label for label, count in zip(self.labels, self.state["counts"], strict=True) if not count]:
            findings.append(Finding(f"The arms {listing(unplayed)} have had no reward yet."))
        if discarded := self.keep_log * np.count_nonzero(self.memory.rows[:, REWARD] == DISCARDED):
            findings.append(Finding(f"{discarded:,} decisions were discarded, and are not in the log."))
        beliefs = "The summary is the agent's belief, given its model. For intervals that hold without that model, "
        return (
            *findings,
            *self._findings(),
            Finding(beliefs + "pass the log to policy.arm_values or policy.evaluate."),
        )

    def plot(self, level: float = 0.95) -> "Figure":
        """The posterior of each parameter."""
        return plots.interval_figure(self.summary(level), f"Posterior, with {level:.0%} intervals")

    @property
    def idata(self) -> Any:
        """Draws from the posterior as it stands, labelled for ArviZ."""
        return to_arviz(self._groups())

    @abstractmethod
    def _groups(self) -> dict[str, xr.Dataset]: ...

    def _findings(self) -> list[Finding]:
        return []

    def _by_arm(self, values: np.ndarray, contexts: Any) -> pd.DataFrame:
        index = contexts.index if isinstance(contexts, pd.DataFrame) else None
        return pd.DataFrame(values, index, pd.Index(self.labels, name="arm"))

    def _by_context_and_arm(self, columns: Iterable[np.ndarray], contexts: Any) -> pd.DataFrame:
        tables = [self._by_arm(values, contexts).stack() for values in columns]
        return pd.concat(tables, axis=1, keys=COLUMNS)
