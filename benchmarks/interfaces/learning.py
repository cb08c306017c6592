"""Forests, policies, bandits, and the reading of files."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import structural
from structural import bandits, datasets, forests, policy

from .clock import Clock

_COVARIATES = [f"x{index}" for index in range(9)]
_ROLES = {"outcome": "y", "covariates": _COVARIATES}


def _rows(clock: Clock, design: str) -> pd.DataFrame:
    return datasets.simulate_effects(design=design, rows=clock.size(1200), covariates=len(_COVARIATES), seed=85)


def causal_forest(clock: Clock) -> None:
    """1,200 rows x 9 covariates, and 120 rows to predict."""
    table = _rows(clock, "confounded")
    clock.study(
        f"""data = {{ file = "data.csv" }}
        model = {{ type = "CausalForest" }}
        fit = {{ outcome = "y", treatment = "w", covariates = {_COVARIATES} }}
        calibration = [{{}}]""",
        table,
    )
    fit, new = clock.fit("fit", lambda: forests.CausalForest().fit(table, treatment="w", **_ROLES)), table[::10]
    clock.each(
        {
            "predict": lambda: fit.predict(new),
            "predict one row": lambda: fit.predict(new[:1]),
            "predict, local linear": lambda: fit.predict(new, linear=True),
            "weights": lambda: fit.weights(new),
            "average_effect": lambda: fit.average_effect(by=table["x0"] > 0.5),
            "best_linear_projection": lambda: fit.best_linear_projection(["x0", "x1"]),
            "calibration": fit.calibration,
            "rank_effect": fit.rank_effect,
            "importance": fit.importance,
            "from_forest": lambda: policy.from_forest(fit, costs=2.8),
        }
    )


def _mean(parameters: Any, row: Any) -> Any:
    return (row["y"] - parameters["level"],)


def other_forests(clock: Clock) -> None:
    """1,200 rows x 9 covariates, 500 trees, and 120 rows to predict."""
    spread, arms, encouraged = (_rows(clock, design) for design in ("spread", "arms", "instrument"))
    labels = np.random.default_rng(85).integers(150, size=len(arms))
    messy = arms.assign(x3=arms["x3"].mask(arms["x4"] > 0.8), x5=[f"shop {label}" for label in labels], g=labels // 2)
    moments = forests.MomentForest(500, moment=_mean, parameters=["level"])
    fits = {
        "regression": (spread, partial(forests.RegressionForest(500).fit, **_ROLES)),
        "quantiles": (spread, partial(forests.QuantileForest(500).fit, **_ROLES)),
        "classes": (arms, partial(forests.ProbabilityForest(500).fit, outcome="w", covariates=_COVARIATES)),
        "instrument": (
            encouraged,
            partial(forests.InstrumentalForest(500).fit, treatment="w", instrument="z", **_ROLES),
        ),
        "three arms, messy": (messy, partial(forests.CausalForest(500).fit, treatment="w", cluster="g", **_ROLES)),
        "moments": (spread, partial(moments.fit, columns=["y"], covariates=_COVARIATES)),
    }
    for name, (table, call) in fits.items():
        fit = clock.fit(name, partial(call, table))
        clock.each({f"{name}: predict": partial(fit.predict, table[::10])})


def policies(clock: Clock) -> None:
    """1,200 rows x 9 features; a log of 3,000 decisions among 4 arms."""
    agent, world = bandits.LinTS(4, 6, floor=0.05), bandits.LinearEnvironment(4, 6, seed=86)
    log = bandits.simulate(agent, world, steps=clock.size(3000), runs=2, keep_logs=True).log()
    clock.study('data = { file = "data.csv" }\nmodel = { type = "arm_values" }', log)
    table = _rows(clock, "arms")
    effects = table[["effect_b", "effect_c"]].assign(control=0.0)
    features, scores = table[_COVARIATES], effects + np.random.default_rng(86).normal(0, 2, effects.shape)
    tree = clock.fit("tree of depth 2", lambda: policy.PolicyTree(2).fit(features, scores))
    clock.each(
        {
            "assign": lambda: tree.assign(features),
            "tree of depth 2, with a budget": lambda: policy.PolicyTree(2, budget=0.3, control="control").fit(
                features, scores
            ),
            "tree of depth 3, 12 cuts": lambda: policy.PolicyTree(3, cuts=12).fit(features, scores),
            "tree of depth 5": lambda: policy.PolicyTree(5).fit(features, scores),
            "learn": lambda: policy.learn(table, treatment="w", **_ROLES),
            "arm_values": lambda: policy.arm_values(log),
            "evaluate": lambda: policy.evaluate(log, lambda rows: np.where(rows["x0"] > 0, 1, 2), baseline=0),
        }
    )


def _played(kind: type[bandits.Agent], rounds: bandits.Rounds, features: int) -> bandits.Agent:
    agent = kind(4, features)
    for context, rewards in zip(rounds.contexts, rounds.rewards, strict=True):
        decision = agent.choose(context if features else None)
        agent.update(decision, rewards[decision.arm])
    return agent


def bandit_agents(clock: Clock) -> None:
    """1,500 decisions among 4 arms, with 6 features."""
    steps, world = clock.size(1500), bandits.LinearEnvironment(4, 6, binary=True, seed=87)
    clock.study(
        f"""data = {{ layout = "linear", arms = 4, features = 6 }}
        model = {{ type = "simulate", steps = {steps}, agents = {{ LinTS = {{ type = "LinTS" }} }} }}"""
    )
    rounds = world.sample(steps)
    agent = clock.fit("live LinTS", lambda: _played(bandits.LinTS, rounds, 6))
    others = {bandits.LinUCB: 6, bandits.LogisticTS: 6, bandits.BernoulliTS: 0, bandits.GaussianTS: 0}
    clock.each({f"live {kind.__name__}": partial(_played, kind, rounds, width) for kind, width in others.items()})
    clock.each(
        {
            "predict": lambda: agent.predict(rounds.contexts),
            "probabilities": lambda: agent.probabilities(rounds.contexts),
            "warm_start": lambda: bandits.LinTS(4, 6).warm_start(agent.log),
            "choose_batch": lambda: agent.choose_batch(rounds.contexts),
            "simulate": lambda: bandits.simulate(bandits.LinTS(4, 6), world, steps=steps),
        }
    )


def files(clock: Clock) -> None:
    """20,000 rows x 12 columns; a tenth of them in the spreadsheet."""
    table = datasets.simulate_effects(design="arms", rows=clock.size(20_000), covariates=8, seed=88)
    writers = {
        "commas.csv": partial(table.to_csv, index=False),
        "semicolons.csv": partial(table.to_csv, index=False, sep=";", decimal=","),
        "table.parquet": table.to_parquet,
        "table.dta": table.to_stata,
        "table.xlsx": partial(table[::10].to_excel, index=False),
    }
    for name, write in writers.items():
        write(path := Path(clock.folder) / name)
        clock.each({f"read_table, {name}": partial(structural.read_table, path)})
