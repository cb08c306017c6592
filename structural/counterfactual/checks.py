"""Which draws and markets of a counterfactual mean something, and what to tell the user about the rest."""

import numpy as np
import pandas as pd

from structural.counterfactual.plan import Plan
from structural.counterfactual.quantities import market_totals
from structural.counterfactual.setting import Setting
from structural.demand.protocol import LOVERS_FOR_PRICES
from structural.errors import ConvergenceError, listing
from structural.results.result import Finding

# Surplus divides by the price coefficient, so even a sliver of consumers near zero spoils it.
_LOVERS_FOR_SURPLUS = 0.001
# Fewer odd draws than one tail of a 95% interval cannot move its ends far.
_NOTICEABLE = 0.025
_LOGNORMAL = "If the price coefficient is random, make it '-lognormal'; if not, it may need instruments= or a prior."

Raw = dict[str, np.ndarray]


def review_solutions(
    raw: Raw, plan: Plan, setting: Setting, given_costs: np.ndarray, *, has_prices: bool = True
) -> tuple[np.ndarray, list[Finding]]:
    """Whether each draw and market has a solution. Raises if most have none."""
    market_of = setting.market_of(plan.changed.market)
    finite = np.isfinite(market_totals(raw["share"], market_of))
    lovers = _lovers(raw, finite[:, 0], has_prices)
    not_finite = "demand is not finite, as when a term takes the log of zero"
    if setting.markets is not None:
        not_finite = "no utilities reproduce the observed shares, or " + not_finite
    failures = {not_finite: ~finite.all(axis=1)}
    if plan.firms is not None:
        failures = {
            f"over {LOVERS_FOR_PRICES:.0%} of consumers like higher prices, so profit has no maximum": (
                lovers > LOVERS_FOR_PRICES
            ),
            **failures,
            "no prices were found that meet the first-order conditions": ~raw["stationary"].all(axis=1),
            "the prices are not a maximum of some firm's profit (second-order conditions)": ~raw["concave"].all(axis=1),
        }
    converged, causes = np.ones(lovers.shape, bool), []
    for cause, failed in failures.items():
        if (failed & converged).any():
            causes.append(f"in {(failed & converged).sum():,}, {cause}")
        converged &= ~failed

    findings = []
    if not converged.all():
        findings.append(_failure_finding(converged, causes, lovers, setting))
    elif plan.firms is not None:
        where = "" if setting.markets is None else " in every market"
        findings.append(Finding(f"All {len(converged):,} draws meet the first- and second-order conditions{where}."))
    if plan.firms is not None:
        findings += _cost_findings(raw["cost"][:, 0], plan, np.isnan(given_costs), converged[:, market_of], setting)
        findings += _local_findings(raw["unbeaten"].all(axis=1)[converged], setting)
    return converged, findings


def review_surplus(
    raw: Raw, converged: np.ndarray, surplus: str | None, *, has_prices: bool
) -> tuple[np.ndarray, list[Finding]]:
    """Whether each draw and market has a surplus in money."""
    lovers, findings = _lovers(raw, converged, has_prices), []
    has_surplus = converged & (lovers <= _LOVERS_FOR_SURPLUS) & (surplus is not None)
    if (spoiled := converged & (lovers > _LOVERS_FOR_SURPLUS)).any():
        others = "draws" if converged.shape[1] == 1 else "draws and markets"
        shown = "is not reported" if has_surplus.mean() < 0.5 else f"is summarised over the other {others}"
        message = (
            f"In {_draws(spoiled)} some consumers like higher prices (typically {np.median(lovers[spoiled]):.2%} of "
            f"them). Their surplus in money is undefined, and profit has at best a local maximum; surplus {shown}. "
            f"{_LOGNORMAL}"
        )
        findings.append(Finding(message, problem=True))
    elif (few := converged & (lovers > 0)).any():
        message = f"At most {lovers[few].max():.3%} of consumers like higher prices, in {_draws(few)} with a solution."
        findings.append(Finding(message + " They are left out of the surplus."))
    elif "price_lovers" in raw:
        findings.append(Finding("No consumers like higher prices" + ("." if converged.all() else " where solved.")))
    if surplus is None:
        message = "Surplus is not reported: this demand has no formula for it, and more than prices change."
        findings.append(Finding(message, problem=True))
    return has_surplus, findings


def extrapolation_findings(prices: np.ndarray, converged: np.ndarray, setting: Setting) -> list[Finding]:
    observed = setting.observed
    codes, labels = setting.item_codes(observed.items)
    low = pd.Series(np.where(observed.available, observed.prices, np.inf).min(axis=0)).groupby(codes).transform("min")
    high = pd.Series(np.where(observed.available, observed.prices, -np.inf).max(axis=0)).groupby(codes).transform("max")
    solved, prices = converged[:, setting.market_of(observed)], prices[:, : codes.size]
    outside = solved & (
        (prices < low.to_numpy() - 1e-9 * abs(low.to_numpy())) | (prices > (1 + 1e-9) * high.to_numpy())
    )
    if not (beyond := (low < high).to_numpy() & (2 * outside.sum(axis=0) > solved.sum(axis=0))).any():
        return []
    items = listing([labels[code] for code in np.unique(codes[beyond])])
    where = "" if setting.markets is None else " in some markets"
    return [
        Finding(f"The new price of {items} lies outside its observed range{where}, so the model's shape alone decides.")
    ]


def _lovers(raw: Raw, like: np.ndarray, has_prices: bool) -> np.ndarray:
    return raw["price_lovers"].max(axis=1) if has_prices and "price_lovers" in raw else np.zeros(like.shape)


def _draws(marked: np.ndarray) -> str:
    """Such as `149 of 500 draws (600 of 47,000 pairs of draw and market)`."""
    pairs = f" ({marked.sum():,} of {marked.size:,} pairs of draw and market)" * (marked.shape[1] > 1)
    return f"{marked.any(axis=1).sum():,} of {len(marked):,} draws{pairs}"


def _failure_finding(converged: np.ndarray, causes: list[str], lovers: np.ndarray, setting: Setting) -> Finding:
    remedy = _LOGNORMAL if lovers.max() > LOVERS_FOR_PRICES else "Check the scenario, the costs and the model."
    message = f"{_draws(~converged)} have no solution: {'; '.join(causes)}."
    kept = "The summary describes the others"
    if setting.markets is not None:
        failed = (~converged).sum(axis=0)
        worst = np.argsort(-failed, kind="stable")[: np.count_nonzero(failed)]
        message += f" The markets that fail most often are {listing(setting.markets.labels[worst])}."
        kept = "Each draw's means leave out its unsolved markets, which is likely to understate large price rises"
    if converged.mean() < 0.5:
        mass = f" About {np.median(lovers):.1%} of consumers like higher prices." * bool(np.median(lovers))
        raise ConvergenceError(f"{message}{mass} {remedy}")
    return Finding(f"{message} {kept}, and `converged` marks which. {remedy}", problem=True)


def _cost_findings(
    costs: np.ndarray, plan: Plan, recovered: np.ndarray, solved: np.ndarray, setting: Setting
) -> list[Finding]:
    market = plan.baseline.market
    below = solved & (costs < 0) & (recovered & market.inside & market.available.any(axis=0))
    if not below.any():
        return [Finding("No recovered marginal cost is negative.")] * bool(recovered.all())
    negative = below.sum(axis=0) / np.maximum(solved.sum(axis=0), 1)
    worst = pd.unique(plan.labels[np.argsort(-negative)[: np.count_nonzero(negative)]])
    extent, cause = f"up to {negative.max():.1%} of draws", "Price may be endogenous or the outside share too small"
    if setting.markets is not None:
        extent = f"{below.sum() / solved.sum():.2%} of all the rows and draws"
        cause = "The instruments may be weak, or firms may not price as assumed"
    message = (
        f"Recovered marginal costs are negative for {listing(worst)}, in {extent}: demand is too inelastic to explain "
        f"these prices. {cause}; or give costs= or margins=."
    )
    return [Finding(message, problem=bool(negative.max() > _NOTICEABLE))]


def _local_findings(unbeaten: np.ndarray, setting: Setting) -> list[Finding]:
    if unbeaten.all():
        return []
    beaten, cases = 1 - unbeaten.mean(), "draws" if setting.markets is None else "solved pairs of draw and market"
    message = (
        f"In {beaten:.1%} of {cases} the equilibrium is only local: a firm would earn more at a much higher price, "
        "selling to the few consumers who barely notice price. That rests on the far tail of the tastes."
    )
    return [Finding(message, problem=bool(beaten > _NOTICEABLE))]
