"""Small dynamic models, and a slow, obvious solver to check them against."""

import json

import numpy as np
import numpyro.distributions as dist
from conftest import shared_file
from scipy.special import logsumexp, softmax

from structural import dynamic

ACTIONS = ["keep", "repair", "replace"]
PRICES = np.array([[0.8, 0.2, 0.0], [0.2, 0.6, 0.2], [0.0, 0.3, 0.7]])
STATES = {"wear": 8, "price": [0.8, 1.0, 1.4]}
STEPS = [0.3, 0.5, 0.2]
TRUTH = {"upkeep": 0.35, "repair": 1.6, "replace": 3.5}


def reference(name):
    return next(case for case in json.loads(shared_file("reference/dynamic.json").read_text()) if case["id"] == name)


def bus_data(table, **roles):
    return dynamic.DecisionData(table, unit="bus", period="month", state="state", action="decision", **roles)


def panel(table, state=("wear", "price")):
    return dynamic.DecisionData(table, unit="unit", period="period", state=state, action="action")


def normal_priors(*names):
    return {name: dist.Normal(0.0, 10.0) for name in names}


def machine_utility(p, state):
    upkeep = p["upkeep"] * state["wear"]
    return {"keep": -upkeep, "repair": -upkeep / 2 - p["repair"], "replace": -p["replace"] * state["price"]}


def wear_after(state, action):
    return {"keep": state["wear"], "repair": state["wear"] - 2, "replace": 0}[action]


def machine(estimated=False, discount_factor=0.9, utility=machine_utility, **options):
    """Three actions and two state variables. A repair takes off two steps of wear, and needs that much."""
    transitions = {
        "wear": dynamic.Increments(None if estimated else STEPS, after=wear_after),
        "price": dynamic.Frequencies(by_action=False) if estimated else PRICES,
    }
    options = {"states": STATES, "actions": ACTIONS, "available": lambda s: {"repair": s["wear"] >= 2}} | options
    priors = options.pop("priors", normal_priors(*TRUTH))
    return dynamic.DynamicChoice(utility, transitions, discount_factor, priors, **options)


def machine_arrays(p, steps=STEPS):
    """The same model's utility and transitions, written out cell by cell."""
    utility, moves = np.zeros((3, 8, 3)), np.zeros((3, 8, 3, 8, 3))
    for wear, price in np.ndindex(8, 3):
        upkeep = p["upkeep"] * wear
        repair = -upkeep / 2 - p["repair"] if wear >= 2 else -np.inf
        utility[:, wear, price] = -upkeep, repair, -p["replace"] * STATES["price"][price]
        for action, origin in enumerate([wear, max(wear - 2, 0), 0]):
            for step, chance in enumerate(steps):
                moves[action, wear, price, min(origin + step, 7)] += chance * PRICES[price]
    return utility.reshape(3, 24), moves.reshape(3, 24, 24)


def value_iteration(utility, moves, discount):
    """Values, and the policy by action and state."""
    values = np.zeros(utility.shape[1])
    for _ in range(int(np.log(1e-15) / np.log(max(discount, 1e-3))) + 1):
        worth = utility + discount * np.stack([matrix @ values for matrix in moves])
        values = logsumexp(worth, axis=0)
    return values, softmax(worth, axis=0)


def controlled(policy, moves):
    return np.einsum("as,ast->st", policy, moves)


def steady_state(policy, moves):
    return np.linalg.matrix_power(controlled(policy, moves), 2**14)[0]


def within_errors(fit, truth, errors=3.5):
    summary = fit.summary()
    assert set(summary.index) == set(truth)
    distance = (summary["estimate"] - [truth[row] for row in summary.index]) / summary["std_error"]
    assert distance.abs().max() < errors, summary
