"""Which draws of a counterfactual mean something, and what to tell the user about the rest."""

from dataclasses import dataclass

import numpy as np

from structural.counterfactual.plan import Plan
from structural.counterfactual.setting import Setting
from structural.errors import ConvergenceError, listing
from structural.results.result import Finding

# Surplus divides by the price coefficient, so even a sliver of consumers near zero spoils it. Profit is unbounded
# with any such consumers too, but only at prices absurdly far away unless they are numerous.
_LOVERS_FOR_SURPLUS, _LOVERS_FOR_PRICES = 0.001, 0.01
# Fewer odd draws than one tail of a 95% interval cannot move its ends far.
_NOTICEABLE = 0.025
_LOGNORMAL = "If the price coefficient is random, make it '-lognormal'; if not, it may need instruments= or a prior."


@dataclass(frozen=True)
class Verdict:
    """`converged` and `has_surplus` are by draw."""

    converged: np.ndarray
    has_surplus: np.ndarray
    findings: list[Finding]
    assumptions: list[str]


def review(
    raw: dict[str, np.ndarray],
    plan: Plan,
    setting: Setting,
    given_costs: np.ndarray,
    *,
    has_prices: bool,
    surplus: str | None,
) -> Verdict:
    count = len(raw["share"])
    lovers = raw["price_lovers"].max(axis=1) if has_prices and "price_lovers" in raw else np.zeros(count)
    failures = {
        "demand is not finite, as when a term takes the log of zero": ~np.isfinite(raw["share"]).all(axis=(1, 2))
    }
    if plan.firms is not None:
        failures = {
            f"over {_LOVERS_FOR_PRICES:.0%} of consumers like higher prices, so profit has no maximum": (
                lovers > _LOVERS_FOR_PRICES
            ),
            "no prices were found that meet the first-order conditions": ~raw["stationary"].all(axis=1),
            "the prices are not a maximum of some firm's profit (second-order conditions)": ~raw["concave"].all(axis=1),
            **failures,
        }
    converged, causes = np.ones(count, bool), []
    for cause, failed in failures.items():
        if (failed & converged).any():
            causes.append(f"in {(failed & converged).sum():,}, {cause}")
        converged &= ~failed

    findings = []
    if not converged.all():
        remedy = _LOGNORMAL if lovers.max() > _LOVERS_FOR_PRICES else "Check the scenario, the costs and the model."
        message = f"{(~converged).sum():,} of {count:,} draws have no solution: {'; '.join(causes)}."
        if converged.mean() < 0.5:
            mass = f" About {np.median(lovers):.1%} of consumers like higher prices." * bool(np.median(lovers))
            raise ConvergenceError(f"{message}{mass} {remedy}")
        message += f" The summary describes the others, and `converged` marks which. {remedy}"
        findings.append(Finding(message, problem=True))
    elif plan.firms is not None:
        findings.append(Finding(f"All {count:,} draws meet the first- and second-order conditions, before and after."))
    if plan.firms is not None:
        findings += _supply_findings(raw, plan, np.isnan(given_costs), converged)

    has_surplus = converged & (lovers <= _LOVERS_FOR_SURPLUS) & (surplus is not None)
    if (spoiled := converged & (lovers > _LOVERS_FOR_SURPLUS)).any():
        shown = "is not reported" if has_surplus.mean() < 0.5 else "is summarised over the other draws"
        message = (
            f"In {spoiled.sum():,} of {count:,} draws some consumers like higher prices (typically "
            f"{np.median(lovers[spoiled]):.2%} of them). Their surplus in money is undefined, and profit has at "
            f"best a local maximum; surplus {shown}. {_LOGNORMAL}"
        )
        findings.append(Finding(message, problem=True))
    elif has_prices and "price_lovers" in raw:
        most = lovers[converged].max()
        findings.append(Finding(f"{f'At most {most:.3%} of' if most else 'No'} consumers like higher prices."))
    assumptions = []
    if surplus == "area":
        assumptions.append("The change in surplus is the area beside the demand curve; its level is not defined.")
    elif surplus is None and has_prices:
        message = "Surplus is not reported: this demand has no formula for it, and more than prices change."
        findings.append(Finding(message, problem=True))
    if has_prices:
        findings += _extrapolation_findings(raw["price"][converged, 1], setting)
    return Verdict(converged, has_surplus, findings, assumptions)


def _supply_findings(
    raw: dict[str, np.ndarray], plan: Plan, recovered: np.ndarray, converged: np.ndarray
) -> list[Finding]:
    market, findings = plan.baseline.market, []
    negative = (raw["cost"][converged] < 0).mean(axis=0) * (recovered & market.inside & market.available.any(axis=0))
    if negative.any():
        worst = np.argsort(-negative)[: np.count_nonzero(negative)]
        message = (
            f"Recovered marginal costs are negative for {listing([market.items[index] for index in worst])}, in up to "
            f"{negative.max():.1%} of draws: demand is too inelastic to explain these prices. Price may be "
            "endogenous or the outside share too small; or give costs= or margins=."
        )
        findings.append(Finding(message, problem=bool(negative.max() > _NOTICEABLE)))
    elif recovered.all():
        findings.append(Finding("No recovered marginal cost is negative."))
    if beaten := (~raw["unbeaten"][converged].all(axis=1)).mean():
        message = (
            f"In {beaten:.1%} of draws the equilibrium is only local: a firm would earn more at a much higher price, "
            "selling to the few consumers who barely notice price. That rests on the far tail of the tastes."
        )
        findings.append(Finding(message, problem=bool(beaten > _NOTICEABLE)))
    return findings


def _extrapolation_findings(prices: np.ndarray, setting: Setting) -> list[Finding]:
    observed = setting.observed
    low = np.where(observed.available, observed.prices, np.inf).min(axis=0)
    high = np.where(observed.available, observed.prices, -np.inf).max(axis=0)
    typical = np.median(prices[:, : low.size], axis=0)
    if not (beyond := (low < high) & ((typical < low) | (typical > high))).any():
        return []
    items = listing(np.array(observed.items, object)[beyond])
    return [Finding(f"The new price of {items} lies outside its observed range, so the model's shape alone decides.")]
