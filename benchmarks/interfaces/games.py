"""Dynamic choice and auctions."""

from structural import auctions, datasets, dynamic
from structural import counterfactual as cf

from .clock import Clock


def dynamic_choice(clock: Clock) -> None:
    """70 buses x 110 months, on 60 states. Both the buses and the states grow."""
    states = clock.size(60)
    table = datasets.simulate_buses(clock.size(70), 110, states=states, maintenance=3.5, seed=77)
    clock.study(
        f"""data = {{ file = "data.csv", unit = "bus", period = "month", state = "state", action = "decision" }}
        model = {{ type = "BusEngine", states = {states} }}
        fit = {{ method = "mle" }}
        counterfactual = [{{ scenarios = [{{ type = "ParameterChange", by = {{ replacement_cost = -2.0 }} }}] }}]""",
        table,
    )
    roles = {"unit": "bus", "period": "month", "state": "state", "action": "decision"}
    data, model = clock.time("DecisionData", lambda: dynamic.DecisionData(table, **roles)), dynamic.BusEngine(states)
    fit = clock.fit("MLE", lambda: model.fit(data, "mle"))
    subsidy = cf.ParameterChange(by={"replacement_cost": -2}, subsidy=True)
    clock.each(
        {
            "predict": fit.predict,
            "hazards": fit.hazards,
            "posterior_predictive": fit.posterior_predictive,
            "subsidy": lambda: cf.evaluate(fit, subsidy),
            "subsidy's path": lambda: cf.evaluate(fit, subsidy).path(),
            "lighter use": lambda: cf.evaluate(fit, cf.TransitionChange(increments=[0.55, 0.45])),
            "demand_curve": lambda: fit.demand_curve("replacement_cost", [6, 8, 10, 12]),
            "CCP": lambda: model.fit(data, "ccp"),
            "MCMC": lambda: model.fit(data, "mcmc"),
        }
    )


def sealed_bids(clock: Clock) -> None:
    """900 auctions of two small bidders and one large."""
    bidders, values = {"small": 2, "large": 1}, {"small": [0, 1], "large": [0, 1.4]}
    table = datasets.simulate_bids(clock.size(900), bidders, values, seed=78)
    clock.study(
        """data = { file = "data.csv", auction = "auction", bid = "bid", group = "group" }
        model = { type = "FirstPrice" }
        counterfactual = [{ scenarios = [{ type = "Reserve", price = 0.4 }] }]""",
        table,
    )
    data = clock.time("BidData", lambda: auctions.BidData(table, auction="auction", bid="bid", group="group"))
    fit = clock.fit("MCMC", lambda: auctions.FirstPrice().fit(data))
    clock.each(
        {
            "valuations": fit.valuations,
            "posterior_predictive": fit.posterior_predictive,
            "reserve": lambda: cf.evaluate(fit, cf.Reserve(0.4)),
            "preference": lambda: cf.evaluate(fit, cf.BidPreference({"small": 0.1})),
            "second price": lambda: cf.evaluate(fit, cf.AuctionFormat("second_price")),
            "reserve_curve": fit.reserve_curve,
            "SVI": lambda: auctions.FirstPrice().fit(data, "svi"),
            "GPV": lambda: auctions.FirstPrice().fit(data, "gpv"),
            "GPV, with valuations": lambda: auctions.FirstPrice().fit(data, "gpv").valuations(),
        }
    )


def search_ads(clock: Clock) -> None:
    """7 advertisers in 9,000 queries."""
    table = datasets.simulate_search(7, clock.size(9000), seed=79)
    clock.study(
        """data = { file = "data.csv" }
        model = { type = "PositionAuction" }
        counterfactual = [{ scenarios = [{ type = "AuctionFormat", format = "vcg" }] }]""",
        table,
    )
    log = clock.time("SearchLog", lambda: auctions.SearchLog(table))
    fit = clock.fit("MCMC", lambda: auctions.PositionAuction().fit(log))
    clock.each(
        {
            "valuations": fit.valuations,
            "click_curve": lambda: fit.click_curve("ad01"),
            "posterior_predictive": fit.posterior_predictive,
            "VCG": lambda: cf.evaluate(fit, cf.AuctionFormat("vcg")),
            "squashed scores": lambda: cf.evaluate(fit, cf.QualityScores(squash=0.5)),
            "SVI": lambda: auctions.PositionAuction().fit(log, "svi"),
        }
    )
