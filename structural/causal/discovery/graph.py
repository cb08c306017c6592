"""The result of causal discovery."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pandas.api import types
from scipy.sparse import csgraph

from structural.causal.discovery.independence import Tester
from structural.errors import DataError
from structural.results import plots
from structural.results.estimate import critical_value
from structural.results.result import Diagnostics, Finding, Result
from structural.storable import storable
from structural.tables.frames import position

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ASSUMPTIONS = (
    "No unmeasured variable causes two of the columns, and rows were not selected on the columns' effects.",
    "There is no feedback, such as between price and quantity in a market.",
    "Effects do not cancel exactly (faithfulness).",
    "Relations are linear with roughly normal errors, and rows are independent.",
)
_MOST_DRAWN = 100


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CausalGraph(Result):
    """The links that no set of other variables explains away, with arrows where the data or knowledge fix them.

    Attributes:
        variables: The columns, sorted.
        links: A row for each link, behind `summary()`.
        correlation: The variables' correlation matrix.
        assumptions: What must be true, and cannot be checked, for an arrow to mean a cause.
    """

    variables: tuple[str, ...]
    links: pd.DataFrame
    correlation: np.ndarray
    observations: int
    alpha: float
    findings: tuple[Finding, ...] = ()
    assumptions: tuple[str, ...] = _ASSUMPTIONS

    @property
    def title(self) -> str:
        counts = f"{len(self.directed):,} arrows and {len(self.undirected):,} undirected links"
        return (
            f"PC graph of {len(self.variables):,} variables, {self.observations:,} rows, alpha {self.alpha:g}: "
            f"{counts}. Assumes no hidden common cause, no feedback, faithfulness and linear relations"
        )

    @property
    def directed(self) -> list[tuple[str, str]]:
        """The arrows, as (cause, effect)."""
        return self._pairs(self.links[self.links["directed"]])

    @property
    def undirected(self) -> list[tuple[str, str]]:
        """The links whose direction is not known."""
        return self._pairs(self.links[~self.links["directed"]])

    @property
    def skeleton(self) -> list[tuple[str, str]]:
        """Every link, as a sorted pair."""
        return sorted((min(pair), max(pair)) for pair in self._pairs(self.links))

    @staticmethod
    def _pairs(links: pd.DataFrame) -> list[tuple[str, str]]:
        return list(zip(links["source"], links["target"], strict=True))

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row per link: whether it is `directed`, and its weakest partial correlation, which is not an effect.

        The interval and `p_value` are Fisher's for that one test, and ignore the search. After resampling,
        `link_share` and `arrow_share` say how often the link and its arrow came back.
        """
        table = self.links.astype({"source": str, "target": str}).set_index(["source", "target"])
        sizes, estimate = table.pop("conditioned"), table["estimate"]
        spread = 1 / np.sqrt(self.observations - sizes - 3)
        lower, upper = (np.tanh(np.arctanh(estimate) + sign * critical_value(level) * spread) for sign in (-1, 1))
        p_values = Tester(self.correlation, self.observations).p_values(estimate, sizes)
        table = table.assign(std_error=(1 - estimate**2) * spread, lower=lower, upper=upper, p_value=p_values)
        return table[[*table.columns.drop(shares := table.filter(like="share").columns), *shares]]

    def independence(self, first: str, second: str, given: Any = ()) -> float:
        """The p-value of Fisher's z test that two variables are independent, given others."""
        names = [first, second, *(given if types.is_list_like(given) else [given])]
        places = np.array([position(name, self.variables, "variable", "independence") for name in names])
        if len(set(places)) < len(places) or len(places) >= self.observations - 1:
            raise DataError("independence takes two variables and a set of others, all different and fewer than rows.")
        tester = Tester(self.correlation, self.observations)
        return float(tester.p_values(tester.partial(places[0], places[1:2], places[None, 2:]), len(places) - 2)[0, 0])

    def headline(self, level: float = 0.95) -> list[str]:
        return [f"{self.title}."]

    def diagnostics(self) -> Diagnostics:
        """What was checked, and then what is assumed."""
        return Diagnostics([*self.findings, *(Finding(f"Assumed: {words}") for words in self.assumptions)])

    def to_networkx(self) -> Any:
        """A `networkx.DiGraph`. An undirected link is a pair of opposite edges whose `directed` attribute is false."""
        try:
            import networkx
        except ImportError:
            raise DataError("to_networkx needs the networkx package: pip install networkx.") from None
        graph = networkx.DiGraph()
        graph.add_nodes_from(self.variables)
        for (source, target), attributes in self.summary().to_dict("index").items():
            graph.add_edge(source, target, **attributes)
            if not attributes["directed"]:
                graph.add_edge(target, source, **attributes)
        return graph

    def plot(self, level: float = 0.95) -> "Figure":
        """The variables on a circle, where no link can pass behind one. Undirected links are dashed."""
        if (count := len(self.variables)) > _MOST_DRAWN:
            raise DataError(f"A plot holds {_MOST_DRAWN} variables, not {count:,}. Draw part of to_networkx().")
        side = min(4.5 + count / 10, 11)
        figure, (panel,) = plots.new_figure(1, side, width=side + 1)
        angles = np.pi / 2 - 2 * np.pi * np.arange(count) / count
        points = dict(zip(self._drawing_order(), np.column_stack([np.cos(angles), np.sin(angles)]), strict=True))
        for name, (x, y) in points.items():
            panel.plot(x, y, "o", color=plots.INK, markersize=6)
            side_of = "center" if abs(x) < 0.01 else "left" if x > 0 else "right"
            turn = {"rotation": np.degrees(np.arctan(y / x)), "rotation_mode": "anchor"} if count > 20 else {}
            side_of = ("left" if x > 0 else "right") if turn else side_of
            panel.text(1.08 * x, 1.08 * y, plots.text(name), ha=side_of, va="center", fontsize=9, **turn)
        for link in self.links.itertuples():
            style = {"arrowstyle": "-|>", "color": plots.INK} if link.directed else {"arrowstyle": "-", "ls": "--"}
            style = {"color": plots.GREY, "lw": 0.7 + 1.5 * abs(link.estimate), "shrinkA": 6, "shrinkB": 6} | style
            panel.annotate("", points[link.target], points[link.source], arrowprops=style)
        panel.set(xlim=(-1.3, 1.3), ylim=(-1.25, 1.25), aspect="equal")
        panel.set_axis_off()
        panel.set_title("Causes, if no common cause is hidden; dashed: direction unknown", loc="left", fontsize=10)
        return figure

    def _drawing_order(self) -> list[str]:
        """Depth first, which keeps linked variables near each other."""
        names, count = pd.Index(self.variables), len(self.variables)
        linked = np.zeros((count, count))
        linked[names.get_indexer(self.links["source"]), names.get_indexer(self.links["target"])] = 1
        walks = (csgraph.depth_first_order(linked, node, False, False) for node in range(count))
        return [names[node] for node in dict.fromkeys(node for walk in walks for node in walk)]
