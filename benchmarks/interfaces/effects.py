"""Average effects, instruments and research designs."""

from functools import partial
from importlib.util import find_spec

from structural import causal, datasets

from .clock import Clock


def average_effects(clock: Clock) -> None:
    """2,500 rows x 13 covariates."""
    table = datasets.simulate_confounding(clock.size(2500), 13, seed=80)
    roles = {"outcome": "y", "treatment": "w", "covariates": list(table.filter(regex="^x"))}
    clock.study(
        f"""data = {{ file = "data.csv" }}
        model = {{ type = "aipw", outcome = "y", treatment = "w", covariates = {roles["covariates"]} }}""",
        table,
    )
    fit = clock.fit("aipw", lambda: causal.aipw(table, **roles))
    clock.each({"sensitivity": fit.sensitivity, "plot_overlap": fit.plot_overlap, "plot_balance": fit.plot_balance})
    names = "partially_linear", "ipw", "matching", "double_selection", "residual_balancing", "outcome_model"
    clock.each({name: partial(getattr(causal, name), table, **roles) for name in names})
    clock.each({"aipw, lasso": lambda: causal.aipw(table, **roles, learner="lasso")})
    if find_spec("bartz"):
        clock.each({"outcome_model, BART": lambda: causal.outcome_model(table, **roles, model="bart")})


def instruments(clock: Clock) -> None:
    """30,000 rows with 70 instruments and 150 absorbed effects; 2,500 rows x 7 covariates for `late`."""
    ads = datasets.simulate_ad_positions(clock.size(30_000), tests=70, advertisers=150, seed=81)
    formula = "click ~ [position ~ test]"
    clock.study(
        f"""data = {{ file = "data.csv" }}
        model = {{ type = "iv", formula = "{formula}", absorb = "advertiser" }}""",
        ads,
    )
    fit = clock.fit("2SLS", lambda: causal.iv(ads, formula, absorb="advertiser"))
    table = datasets.simulate_effects(design="instrument", rows=clock.size(2500), covariates=7, seed=81)
    roles = {"outcome": "y", "treatment": "w", "instruments": ["z"], "covariates": list(table.filter(regex="^x"))}
    clock.each(
        {
            "anderson_rubin": fit.anderson_rubin,
            "Fuller, clustered": lambda: causal.iv(ads, formula, method="fuller", cluster="advertiser"),
            "late": lambda: causal.late(table, **roles),
        }
    )


def curves(clock: Clock) -> None:
    """3,000 rows to fit, and 300 to predict."""
    table = datasets.simulate_airline(clock.size(3000), seed=82)
    clock.study(
        """data = { file = "data.csv" }
        model = { type = "DeepIV" }
        fit = { outcome = "y", treatment = "p", instruments = ["z"], covariates = ["t", "s"] }""",
        table,
    )
    roles, new = {"outcome": "y", "treatment": "p", "instruments": ["z"], "covariates": ["t", "s"]}, table[::10]
    for name, model in {"Deep IV": causal.DeepIV(), "sieve": causal.SieveIV()}.items():
        fit = clock.fit(name, partial(model.fit, table, **roles))
        clock.each(
            {
                f"{name}: predict": partial(fit.predict, new),
                f"{name}: slope": partial(fit.slope, new),
                f"{name}: effect": partial(fit.effect, new, 15, 20),
                f"{name}: best_prices": partial(fit.best_prices, new, 5.0),
            }
        )


def designs(clock: Clock) -> None:
    """2,000 units x 9 periods; 7,000 rows about a cutoff; 3,000 rows of 14 variables."""
    cohorts = {start: clock.size(500) for start in (3, 4, 8, 0)}
    stores = datasets.simulate_rollout(cohorts, 9, confounded=True, seed=83)
    clock.study(
        """data = { file = "data.csv" }
        model = { type = "did", outcome = "y", unit = "unit", period = "period", first_treated = "first_treated" }""",
        stores,
    )
    roles = {"outcome": "y", "unit": "unit", "period": "period", "first_treated": "first_treated"}
    fit = clock.fit("did", lambda: causal.did(stores, **roles, covariates=["x"]))
    clock.each({name: getattr(fit, name) for name in ("event_study", "by_cohort", "by_period", "group_time")})
    offers = datasets.simulate_cutoff(clock.size(7000), design="fuzzy", seed=83)
    clock.fit("rd", lambda: causal.rd(offers, outcome="y", running="x", treatment="w", covariates=["z"]))
    signals = datasets.simulate_graph(14, clock.size(3000), seed=83)
    clock.fit("discover", lambda: causal.discover(signals, resamples=50))


def synthetic_controls(clock: Clock) -> None:
    """25 units x 35 periods. Each unit is also a placebo, so the job grows with the square of the units."""
    table = datasets.simulate_factor_panel(clock.size(25), 35, start=27, seed=84)
    clock.study(
        """data = { file = "data.csv" }
        model = { type = "synthetic_did", outcome = "y", unit = "unit", period = "period", treated = 1, start = 27 }""",
        table,
    )
    roles = {"outcome": "y", "unit": "unit", "period": "period", "treated": 1, "start": 27}
    for name in ("synthetic_control", "synthetic_did", "matrix_completion"):
        clock.fit(name, partial(getattr(causal, name), table, **roles), growth=2)
