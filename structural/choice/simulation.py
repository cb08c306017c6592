"""Draw choices from a model, and compare them with the observed ones."""

from typing import Any

import jax
import numpy as np

from structural.choice.layout import Layout
from structural.choice.problem import Problem
from structural.choice.program import choice_distribution, user_normals
from structural.inference.predictive import as_key, random_keys
from structural.numerics.batches import map_draws
from structural.results.checks import PredictiveCheck


def simulate_choices(problem: Problem, vectors: np.ndarray, seed: int) -> np.ndarray:
    """`item[draw, case]`, with every user's tastes drawn afresh from the population."""
    arrays = (problem.cases, problem.user_of_case, problem.demographics)
    return map_draws(_simulate, problem.specification.layout, (vectors, random_keys(len(vectors), seed)), arrays)


def check_choices(source: str, problem: Problem, vectors: np.ndarray, seed: int) -> PredictiveCheck:
    """Shares test the intercepts, the price paid tests price sensitivity, and loyalty tests differences in taste."""
    design, data = problem.specification.design, problem.data
    weights = np.ones(len(data.cases)) if data.weights is None else data.weights
    names = [f"share of {item}" for item in design.items]
    users, count = problem.user_of_case.astype(np.int64), len(design.items)
    histories = np.bincount(users)
    pairs = histories @ (histories - 1)
    names += ["two choices by one user agree"] * bool(pairs) + ["mean price paid"] * (design.price is not None)
    case_of_row, positions = data.case_of_row, design.item_positions(data)

    def statistics(picks: np.ndarray) -> list[float]:
        values = list(np.bincount(picks, weights, count) / weights.sum())
        if pairs:
            repeats = np.unique(users * count + picks, return_counts=True)[1]
            values.append(repeats @ (repeats - 1) / pairs)
        if design.price is not None:
            values.append(np.average(problem.features[design.price][positions == picks[case_of_row]], weights=weights))
        return values

    simulated = np.array([statistics(picks) for picks in simulate_choices(problem, vectors, seed)])
    return PredictiveCheck(source, tuple(names), np.array(statistics(positions[data.chosen_rows])), simulated)


def _simulate(layout: Layout, draw: tuple[Any, Any], arrays: tuple[Any, ...]) -> Any:
    (parameters, words), (cases, user_of_case, demographics) = draw, arrays
    taste_key, choice_key = jax.random.split(as_key(words))
    normals = None
    if layout.tastes is not None:
        noise = jax.random.normal(taste_key, (layout.tastes.count, demographics.shape[1]))
        normals = user_normals(layout, parameters, demographics, noise)
    return choice_distribution(layout, parameters, cases, normals, user_of_case).sample(choice_key)
