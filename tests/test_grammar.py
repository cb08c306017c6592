"""The same thing has the same name, place and default in every family."""

import importlib
import inspect

import pandas as pd
import pytest

FAMILIES = ["choice", "shopping", "markets", "auctions", "dynamic", "forests", "counterfactual", "causal", "policy"]
FAMILIES += ["bandits", "datasets"]
SYNONYMS = {"df", "random_state", "verbose", "confidence", "n_draws", "num_draws", "cluster_by", "sample_weight"}


def public_calls():
    for family in FAMILIES:
        module = importlib.import_module(f"structural.{family}")
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isfunction(value):
                yield f"{family}.{name}", inspect.signature(value).parameters
            elif inspect.isclass(value) and not issubclass(value, pd.DataFrame):
                for method, function in inspect.getmembers(value, inspect.isfunction):
                    if not method.startswith("_"):
                        yield f"{family}.{name}.{method}", inspect.signature(function).parameters


CALLS = dict(public_calls())


def positional(call):
    return [name for name, p in CALLS[call].items() if p.kind == p.POSITIONAL_OR_KEYWORD and name != "self"]


@pytest.mark.parametrize(("argument", "default"), [("seed", 0), ("level", 0.95), ("progress", True)])
def test_common_arguments_have_one_default(argument, default):
    defaults = {call: given[argument].default for call, given in CALLS.items() if argument in given}
    assert len(defaults) > 20
    assert not {call for call, value in defaults.items() if value not in (default, None, inspect.Parameter.empty)}


def test_no_call_uses_another_name_for_a_common_argument():
    assert not {call for call, given in CALLS.items() if SYNONYMS & set(given)}


def test_estimators_take_the_data_first_and_then_the_method():
    fits = [call for call in CALLS if call.endswith(".fit") and call != "policy.PolicyTree.fit"]
    estimators = [call for call in CALLS if call.startswith("causal.") and call.count(".") == 1]
    assert {positional(call)[0] for call in fits + estimators} == {"data"}
    assert {tuple(positional(call)[1:]) for call in fits} == {(), ("method",)}


def test_the_level_comes_straight_after_what_is_asked_about():
    assert {positional(call)[0] for call in CALLS if call.endswith(".summary")} == {"level"}
    assert {positional(call)[1] for call in CALLS if call.endswith(".predict") and "level" in CALLS[call]} == {"level"}
