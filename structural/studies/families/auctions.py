"""What a study of auctions may name."""

from collections.abc import Mapping, Sequence
from typing import Any

from structural import auctions
from structural.auctions.position import rules as position_rules
from structural.auctions.sealed import rules as sealed_rules
from structural.studies.family import Family


def _rehearse(model: Any, data: Any, scenarios: Sequence[Any], options: Mapping[str, Any]) -> None:
    model.check_scenarios(data, scenarios)


def _exhibits(fit: Any) -> dict[str, Any]:
    return {"Predictive check": fit.posterior_predictive(200)}


def _reserve_curve(
    fit: auctions.FirstPriceFit,
    reserves: Sequence[float] | None = None,
    times: str | None = None,
    outside_value: float | str | None = None,
    draws: int | None = None,
    seed: int = 0,
) -> auctions.ReserveCurve:
    """Under the observed rules: a section's options cannot stand for the method's starred scenarios."""
    return fit.reserve_curve(reserves=reserves, times=times, outside_value=outside_value, draws=draws, seed=seed)


FAMILY = Family(
    models=(auctions.FirstPrice,),
    layouts={"bids": auctions.BidData},
    scenarios=sealed_rules.SCENARIOS,
    solver=auctions.FirstPriceFit.solve_scenarios,
    questions={"reserve_curve": _reserve_curve},
    exhibits=_exhibits,
    caveats=lambda fit: ["Bids are taken to be an equilibrium of risk-neutral bidders who do not collude."],
    rehearse=_rehearse,
)
POSITION_FAMILY = Family(
    models=(auctions.PositionAuction,),
    layouts={"log": auctions.SearchLog},
    scenarios=position_rules.SCENARIOS,
    solver=auctions.PositionFit.solve_scenarios,
    exhibits=lambda fit: {"Values per click, with 95% intervals": fit.valuations()} | _exhibits(fit),
    caveats=lambda fit: ["Each logged bid is taken to be the advertiser's best response to the others."],
    rehearse=_rehearse,
)
