"""What a study of market shares may name."""

from collections.abc import Mapping, Sequence
from typing import Any

from structural import counterfactual, markets
from structural.counterfactual.preparation import make_plan
from structural.markets.binding import build_markets, specify
from structural.studies.family import Family, price_scenarios

# A larger table of elasticities would be mostly empty, and too long to read.
_MOST_ITEMS = 40


def _merger_screens(
    fit: markets.BLPFit, firms: Sequence[Any], *, at: Any = None, draws: int = 1000, seed: int = 0
) -> Any:
    return counterfactual.merger_screens(fit, counterfactual.Merger(firms), at=at, draws=draws, seed=seed)


def _exhibits(fit: markets.BLPFit) -> dict[str, Any]:
    shown = fit.specification.price_terms and len(fit.data.items) <= _MOST_ITEMS
    return {"Elasticities": fit.elasticities(draws=200)} if shown else {}


def _caveats(fit: markets.BLPFit) -> list[str]:
    return [
        "The instruments and the items' features are taken to be unrelated to unobserved quality.",
        "Shares are of all potential consumers. The choice of that market size decides how many would stop buying.",
    ]


def _rehearse(
    model: markets.BLP, data: markets.MarketData, scenarios: Sequence[Any], options: Mapping[str, Any]
) -> None:
    economy = build_markets(model, specify(model, data), data)[0]
    implied = counterfactual.Bertrand() if any(scenario.needs_supply for scenario in scenarios) else None
    make_plan(economy.rows, scenarios, options.get("supply", implied), economy.firms)


FAMILY = Family(
    models=(markets.BLP,),
    layouts={"shares": markets.MarketData},
    scenarios=price_scenarios(),
    questions={
        "merger_screens": _merger_screens,
        "pass_through": counterfactual.pass_through,
        "optimal_prices": counterfactual.optimal_prices,
    },
    exhibits=_exhibits,
    caveats=_caveats,
    rehearse=_rehearse,
)
