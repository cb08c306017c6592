"""Row order, labels, units of measurement and the number of threads change no answer.

These are the estimators and the changes that the families' own files do not try.
"""

import functools
import sys
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
from conftest import MIXED, MIXED_TRUTH, long_data, problems_allowed
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from structural import causal, datasets, forests, policy
from structural import counterfactual as cf
from structural.numerics import threads

ROLES = {"outcome": "y", "treatment": "w", "covariates": ["x0", "x1", "x2"]}
PANEL = {"outcome": "y", "unit": "unit", "period": "period", "start": 9}


@dataclass(frozen=True)
class Case:
    """`answer(tables, name)` is in money, as the `money` columns are. `name` gives what a label has been changed to."""

    tables: Callable
    answer: Callable
    money: tuple[str, ...]
    labels: tuple[str, ...] = ()
    rescaled: tuple[str, ...] = ()


@functools.cache
def choices():
    return [datasets.simulate_choices(MIXED, MIXED_TRUTH, users=100, cases=6)]


@functools.cache
def effects():
    table = datasets.simulate_effects(design="instrument", rows=600, covariates=5)
    return [table.assign(store=np.arange(600) % 60, chain=np.resize(list("abcde"), 600))]


def figures(result):
    return result.summary()[["estimate", "lower", "upper"]]


def merger(tables, name):
    fit = MIXED.fit(long_data(*tables), "mle", simulations=50)
    supply = cf.Bertrand({name(item): item for item in "abcd"})
    summary = cf.evaluate(fit, cf.Merger("a", "b"), supply=supply, outside_share=0.5, draws=0).summary()
    return summary.loc[[("price", name("a")), ("price", name("c")), ("consumer_surplus", "all")], "change"]


def effect(estimator, **options):
    return lambda tables, _: figures(estimator(*tables, **ROLES | options))[:1]


def forest(model, **roles):
    roles = {"outcome": "y", "covariates": ROLES["covariates"]} | roles
    return lambda tables, _: model.fit(*tables, **roles).predict().sort_index()["estimate"]


def curve(model):
    def answer(tables, _):
        fit = model.fit(*tables, outcome="y", treatment="p", instruments=["z"], covariates=["t", "s"])
        return fit.effect(tables[0].sort_index().head(), 15, 20)

    return answer


def synthetic(estimator):
    return lambda tables, name: figures(estimator(*tables, **PANEL, treated=name(1)))


def airline():
    return [datasets.simulate_airline(600)]


def regions():
    return [datasets.simulate_factor_panel(12, 12, start=9)]


EFFECT = {"money": ("y",), "rescaled": ("x0",)}
CASES = {
    "mixed logit": Case(choices, merger, ("price",), ("item", "case"), ("quality",)),
    "aipw": Case(effects, effect(causal.aipw), **EFFECT),
    "clustered": Case(
        effects, effect(causal.partially_linear, learner="lasso", cluster="store"), **EFFECT, labels=("store",)
    ),
    "store effects": Case(
        effects, effect(causal.aipw, covariates=["x0", "chain"], learner="lasso"), **EFFECT, labels=("chain",)
    ),
    "outcome model": Case(effects, effect(causal.outcome_model), **EFFECT),
    "late": Case(effects, effect(causal.late, instruments=["z"], learner="lasso"), **EFFECT),
    "sieve": Case(airline, curve(causal.SieveIV(2)), ("y",), rescaled=("z", "t")),
    "deep iv": Case(airline, curve(causal.DeepIV(hidden=(8,), networks=3, max_steps=200)), ("y",), rescaled=("z", "t")),
    "synthetic control": Case(regions, synthetic(causal.synthetic_control), ("y",), ("unit",)),
    "synthetic did": Case(regions, synthetic(causal.synthetic_did), ("y",), ("unit",)),
    "matrix completion": Case(regions, synthetic(causal.matrix_completion), ("y",), ("unit",)),
    "clustered forest": Case(
        effects, forest(forests.RegressionForest(50), cluster="store"), **EFFECT, labels=("store",)
    ),
    "quantile forest": Case(effects, forest(forests.QuantileForest(50)), **EFFECT),
    "instrumental forest": Case(
        effects, forest(forests.InstrumentalForest(50), treatment="w", instrument="z"), **EFFECT
    ),
    "learned policy": Case(effects, lambda tables, _: figures(policy.learn(*tables, **ROLES, depth=1))[:2], **EFFECT),
}


@contextmanager
def thread_count(count):
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(count))
        stack.enter_context(mock.patch.object(threads, "_pool", lambda _: pool))
        cores = threads.cores
        for name, module in list(sys.modules.items()):
            if name.startswith("structural.") and vars(module).get("cores") is cores:
                stack.enter_context(mock.patch.object(module, "cores", lambda: count))
        yield


def answer(case, tables, name=lambda label: label):
    with problems_allowed():
        return np.asarray(case.answer(tables, name), float)


def changed(tables, columns, change):
    return [table.assign(**{name: change(table[name]) for name in columns if name in table}) for table in tables]


@functools.cache
def unchanged(key):
    return answer(CASES[key], CASES[key].tables())


@pytest.mark.parametrize("key", CASES)
@settings(max_examples=3, phases=[Phase.generate])
@given(seed=st.integers(0, 999), unit=st.sampled_from([1234.5, 0.003, 7e5]), count=st.sampled_from([5, 1, 3]))
def test_row_order_labels_units_and_threads_change_nothing(key, seed, unit, count):
    def name(label):
        return f"{zlib.crc32(f'{seed} {label}'.encode())} é {label}"

    case, expected = CASES[key], unchanged(key)
    tables = [table.sample(frac=1, random_state=seed) for table in case.tables()]
    tables = changed(tables, case.labels, lambda column: column.map(name))
    tables = changed(tables, case.money, lambda column: column * unit)
    tables = changed(tables, case.rescaled, lambda column: column / unit)
    with thread_count(count):
        np.testing.assert_allclose(answer(case, tables, name) / unit, expected, rtol=1e-6, atol=1e-9)
