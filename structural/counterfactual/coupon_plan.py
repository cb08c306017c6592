"""The result of `target_coupons`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from structural.results import plots
from structural.results.inference_data import to_arviz
from structural.results.intervals import COLUMNS, quantiles, tails
from structural.results.result import Finding, Result
from structural.results.sentences import change_sentence
from structural.storable import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

QUANTITIES = ("own_profit", "rival_profit", "category_profit")
_SCORES = {
    "model": "By the model",
    "held_out": "By tastes from held-out trips alone, which understate a list's gain",
    "replay": "Replayed on held-out deals",
    "split": "From half the trips, by tastes from the other half, which understate a list's gain",
    "split_replay": "From half the trips, replayed on the other half's deals",
}


@storable
@dataclass(frozen=True, eq=False, repr=False)
class CouponPlan(Result):
    """Whom to send a coupon, and what each policy gains over sending none, in money over the fitted trips.

    Attributes:
        users: A row per user, the recipients first and then by `gain`: whether to `send` it, and the expected `gain`
            and coupon value `redeemed` that decided so. `demographic` is their chance under that policy.
        gains: By score, `[draw, policy, quantity]`.
        baselines: By score and draw, the item's profit with no coupon.
        profit: Which of `own_profit` and `category_profit` the lists were chosen for.
    """

    description: str
    users: pd.DataFrame
    policies: tuple[str, ...]
    gains: dict[str, np.ndarray]
    baselines: dict[str, np.ndarray]
    profit: str
    assumptions: tuple[str, ...]
    findings: tuple[Finding, ...]

    @property
    def title(self) -> str:
        return self.description

    @property
    def recipients(self) -> pd.Index:
        """The users on the individual list, best first."""
        return self.users.index[self.users["send"]]

    def summary(self, level: float = 0.95, *, relative: bool = False) -> pd.DataFrame:
        """A row per `score`, `policy` and `quantity`: the change in profit; if `relative`, over the item's profit.

        `rival_profit` is the cannibalisation, and `category_profit` the sum. The scores are:

        - `model`: on posterior draws that the lists were not chosen on. It is right if the model is.
        - `held_out`, `split`: by each user's tastes from other trips alone. Those are shrunk, so the gain is too low.
        - `replay`, `split_replay`: from those other trips at real deals, net of promotions, with no model of tastes.

        Without `held_out=`, the `split` rows score lists chosen on half of the fitted trips, on the other half.
        """
        parts = {}
        for score, gains in self.gains.items():
            values = (gains / self.baselines[score][:, None, None] if relative else gains).reshape(len(gains), -1)
            columns = [values.mean(axis=0), values.std(axis=0, ddof=1), *quantiles(values, tails(level))]
            index = pd.MultiIndex.from_product([self.policies, QUANTITIES], names=["policy", "quantity"])
            parts[score] = pd.DataFrame(dict(zip(COLUMNS, columns, strict=True)), index) + 0.0
        return pd.concat(parts, names=["score"])

    def plot(self, level: float = 0.95) -> "Figure":
        """Each policy's gain under each score: for the item alone, and net of its rivals."""
        summary = 100 * self.summary(level, relative=True).drop("none", level="policy")
        figure, axes = plots.new_figure(2, 1.2 + 0.28 * len(summary) / len(QUANTITIES), width=4.4)
        for panel, quantity, title in zip(
            axes, QUANTITIES[::2], ("The item's own profit", "Net of its rivals' losses"), strict=True
        ):
            rows = summary.xs(quantity, level="quantity")
            labels = [(score.replace("_", " "), policy) for score, policy in rows.index]
            plots.interval_panel(panel, labels, rows["estimate"], rows["lower"], rows["upper"], title)
            panel.set_xlabel("Change, % of the item's profit")
        axes[1].set_yticklabels([])
        figure.suptitle(self.description[:100].replace("$", r"\$"), fontsize=11)
        return figure

    def headline(self, level: float = 0.95) -> list[str]:
        summary = 100 * self.summary(level, relative=True)[["estimate", "lower", "upper"]]
        rows = dict(summary.iterrows())
        subjects = {("model", "individual", "own_profit"): "By the model, with the individual list the item's profit"}
        subjects["model", "uniform", "own_profit"] = "Sent at random, it"
        subjects["model", "individual", "category_profit"] = "With the list, and net of its rivals' losses, it"
        subjects |= {
            (score, "individual", self.profit): f"{_SCORES[score]}, {self.profit.replace('_', ' ')}"
            for score in list(self.gains)[1:]
        }
        found = {subject: rows[key] for key, subject in subjects.items() if key in rows}
        return [change_sentence(who, change, lower, upper, level, "%") for who, (change, lower, upper) in found.items()]

    def tables(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        return {"recipients": self.users.loc[self.recipients, ["gain", "redeemed"]]}

    @property
    def idata(self) -> Any:
        """Each score's gains by draw, policy and quantity, for ArviZ."""
        draws, dims = min(map(len, self.gains.values())), ("chain", "draw", "policy", "quantity")
        arrays = {score: (dims, gains[None, :draws]) for score, gains in self.gains.items()}
        return to_arviz(
            {"posterior": xr.Dataset(arrays, {"policy": list(self.policies), "quantity": list(QUANTITIES)})}
        )
