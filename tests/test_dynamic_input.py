"""Bad input is refused, before anything compiles, with its cause and its place. And the loader of Rust's buses."""

import functools
import hashlib
import http.server
import threading

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from conftest import compilations
from dynamic_cases import (
    PRICES,
    bus_data,
    normal_priors,
)

from structural import DataError, datasets, dynamic
from structural.datasets import buses as loader

TABLE = pd.DataFrame(
    {
        "bus": [7] * 5 + [9] * 5,
        "month": [*range(5)] * 2,
        "state": [0, 1, 2, 0, 1, 3, 3, 4, 5, 1],
        "decision": [0, 0, 1, 0, 0, 0, 0, 0, 1, 0],
    }
)
STAY = np.eye(3)


def changed(row, **values):
    table = TABLE.astype(dict.fromkeys(values, object))
    table.loc[row, list(values)] = list(values.values())
    return table.infer_objects()


def general(transitions=(STAY, STAY), utility=lambda p, state: [0.0, p["a"] * state], discount=0.9, **options):
    return dynamic.DynamicChoice(utility, transitions, discount, normal_priors("a"), **options)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (changed(7, state=90), r"off the grid in 1 of 10 rows \(bus, month = \(9, 2\)\)"),
        (changed(7, state=-1), "off the grid"),
        (changed(7, state=3.5), "holds 3.5"),
        (changed(7, state=np.nan), "'state' is missing"),
        (changed(7, month=1), r"repeated in 1 of 10 rows \(bus, month = \(9, 1\)\)"),
        (TABLE.drop(index=6), r"skipped before 1 of 9 rows \(bus, month = \(9, 2\)\)"),
        (TABLE[TABLE["month"] != 1], "skipped before 2 of 8"),
        (TABLE.assign(month=lambda t: "2020-0" + (t["month"] + 1 + (t["month"] > 2)).astype(str)), "skipped"),
        (TABLE.assign(month=[*"abcde"] * 2), "whole numbers or dates"),
        (changed(7, decision=2), "holds 2 in 1 of 10"),
        (TABLE[TABLE["month"] < 2], "'replace' is never taken"),
        (changed(2, decision=0), r"impossible.*\(7, 3\)"),
        (TABLE.drop(columns="state"), "does not exist"),
    ],
)
def test_a_bad_panel(table, words):
    with compilations() as seen, pytest.raises(DataError, match=words):
        dynamic.BusEngine().fit(bus_data(table), "mle")
    assert not seen


@pytest.mark.parametrize("steps", [None, [np.nan, 1, 1, 0, 1, np.nan, 0, 1, 1, 1]])
def test_a_move_that_given_transitions_rule_out(steps):
    data = bus_data(TABLE.assign(steps=steps), increment=steps and "steps")
    with pytest.raises(DataError, match=r"impossible: the first is from state 2 to 0 after action 'replace'"):
        dynamic.BusEngine(increments={1: 1.0}).fit(data, "mle")


def test_a_replacement_that_resets_nothing_is_caught():
    table = pd.DataFrame(
        {"bus": 1, "month": range(150), "state": np.arange(150) // 2, "decision": np.arange(150) == 80}
    )
    with pytest.raises(DataError, match=r"moves 40 steps.*\(1, 81\)"):
        dynamic.BusEngine().fit(bus_data(table), "mle")


@pytest.mark.parametrize("form", ["estimated", "given", "matrices"])
def test_states_counted_from_one_are_caught_and_states_that_never_show_zero_are_not(form):
    def fleet(steps):
        rises = np.random.default_rng(0).choice(steps, (40, 10))
        table = pd.DataFrame({"bus": 0, "month": range(400), "state": rises.cumsum(axis=1).ravel()})
        keep = sum(np.eye(40)[np.minimum(np.arange(40) + step, 39)] for step in steps) / len(steps)
        matrices = general([keep, np.tile(keep[0], (40, 1))])
        increments = dict.fromkeys(steps, 1 / len(steps)) if form == "given" else None
        model = matrices if form == "matrices" else dynamic.BusEngine(40, increments=increments)
        return model, table.assign(decision=table["month"] % 10 == 9)

    for steps in ([0, 1], [1, 2]):
        model, table = fleet(steps)
        model.prepare(bus_data(table))
        with pytest.raises(DataError, match="'state' seems to count from 1"):
            model.prepare(bus_data(table.assign(state=table["state"] + 1)))
    with pytest.raises(DataError, match=r"off the grid.*subtract 1"):
        model.prepare(bus_data(table.assign(state=table["state"].mask(table["month"] == 9, 40))))


def test_a_labelled_matrix_is_read_by_its_labels():
    levels = ["low", "mid", "high"]
    table = pd.DataFrame(PRICES, levels, levels).sort_index().sort_index(axis=1, ascending=False)
    chain = general(table, states=levels, actions=2).specify(None)[0].chain
    np.testing.assert_allclose(chain.weights[chain.row_of[0]], PRICES)
    with pytest.raises(DataError, match="not the states"):
        general(table, states=3, actions=2).specify(None)


def test_increments_out_of_the_row_are_caught():
    with pytest.raises(DataError, match="into the row"):
        dynamic.BusEngine().fit(bus_data(TABLE.assign(d=[1, 1, 0, 1, 0, 0, 1, 1, 1, 0]), increment="d"), "mle")


@pytest.mark.parametrize("discount", [1, 1.0, -0.1, 1.5, np.nan, "0.9", None, True, [0.9, 0.8], dist.Normal(0.9, 0.1)])
def test_a_bad_discount_factor(discount):
    with pytest.raises(DataError, match="discount_factor"):
        dynamic.BusEngine(90, discount)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: general([STAY, STAY * [1, 0.9, 1]]), r"sum to 0.9 in 1 of 6 cells \(action, state = \(1, 1\)\)"),
        (lambda: general([STAY, np.tile([[0.2], [0.3], [0.5]], 3)]), "transpose"),
        (lambda: general([STAY, STAY + [0.1, -0.1, 0]]), "negative"),  # noqa: RUF005
        (lambda: general([STAY, STAY * np.nan]), "missing probability"),
        (lambda: general([STAY, np.eye(4)]), "shape"),
        (lambda: general(dynamic.Increments([1.0])), "states= and actions="),
        (lambda: general(lambda state, action: state + 1, states=3, actions=2), "leads off the grid, to 3"),
        (lambda: general({"x": STAY}, states={"x": 3, "y": 2}, actions=2), "no rule for 'y'"),
        (lambda: general(available=lambda state: [state > 0, state > 1]), "No action is available in 1 of 3"),
        (lambda: general(utility=lambda p, state: [0.0, p["b"]]), "'b', which priors= does not name"),
        (lambda: general(utility=lambda p, state: [0.0, np.ones(2)]), "each of the 3 states"),
        (lambda: general(utility=lambda p, state: {0: p["a"]}), "no entry for the action 1"),
        (lambda: general(utility=lambda p, state: [0.0, np.exp(p["a"])]), "jax.numpy"),
        (lambda: general(types=2), "varying="),
        (lambda: general(horizon=2.5), "horizon="),
        (lambda: general(dynamic.Increments([1.0]), states=10**11, actions=2), "GB of memory"),
    ],
)
def test_a_bad_model(build, words):
    with pytest.raises(DataError, match=words):
        build().solve({"a": 1.0})


@pytest.mark.parametrize(
    ("options", "shift", "words"),
    [
        ({"available": lambda state: {1: state > 2}}, 0, r"unavailable is taken in 1 of 10 rows.*\(7, 2\)"),
        ({"horizon": 4}, 0, "outside the horizon"),
        ({"horizon": 9}, 1, r"range\(1, 10\)"),
        ({"transitions": dynamic.Frequencies()}, 0, "show no move"),
    ],
)
def test_a_model_that_does_not_fit_the_panel(options, shift, words):
    model = general(**{"transitions": np.full((6, 6), 1 / 6), "states": 6, "actions": 2} | options)
    with pytest.raises(DataError, match=words):
        model.fit(bus_data(TABLE.assign(month=TABLE["month"] + shift)), "mle")


def raw_file():
    """Group 2's layout: 4 buses that go 3,000 miles a month from May 1981. The first gets two new engines."""
    headers = [[bus, 5, 81, 0, 0, 10_000 * (bus == 1), 0, 0, 31_000 * (bus == 1), 5, 81] for bus in range(1, 5)]
    return "".join(f"{n:7d}\n" for header in headers for n in [*header, *range(3000, 150_000, 3000)]).encode() + b"\x1a"


@pytest.mark.parametrize("form", [lambda raw: raw, lambda raw: b"\xef\xbb\xbf" + raw.replace(b"\n", b"\r\n")[:-1]])
def test_raw_files_are_read_from_a_folder(tmp_path, form):
    (tmp_path / "RT50.ASC").write_bytes(form(raw_file()))
    table = datasets.rust_buses(2, folder=tmp_path)
    assert table["mileage"][:5].tolist() == [3000, 6000, 9000, 2000, 5000]
    assert table["increment"][1:5].tolist() == [1, 0, 1, 1] and np.flatnonzero(table["decision"]).tolist() == [2, 9]
    assert len(table) == 196 and table["date"][8] == "1982-01"


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (raw_file()[8:], "239 numbers"),
        (raw_file().replace(b"9000", b"9,000", 1), "whole numbers"),
        (raw_file().replace(b" 9000", b" 1000", 1), "bus 1 are out of order"),
        (None, "no file 'rt50.asc'"),
    ],
    ids=["short", "comma", "falls", "absent"],
)
def test_a_damaged_raw_file(tmp_path, raw, words):
    if raw is not None:
        (tmp_path / "rt50.asc").write_bytes(raw)
    with pytest.raises(DataError, match=words):
        datasets.rust_buses(2, folder=tmp_path)


def test_a_download_is_checked_and_cached(tmp_path, monkeypatch):
    served, cache = tmp_path / "rt50.asc", tmp_path / "cache"
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(loader, "_SOURCE", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setitem(
            loader._GROUPS, 2, loader._GROUPS[2]._replace(sha256=hashlib.sha256(raw_file()).hexdigest())
        )
        try:
            with pytest.raises(DataError, match="could not be downloaded"):
                datasets.rust_buses(2, cache=cache)
            served.write_bytes(raw_file() + b" ")
            with pytest.raises(DataError, match="checksum"):
                datasets.rust_buses(2, cache=cache)
            assert not list(cache.iterdir())
            served.write_bytes(raw_file())
            first = datasets.rust_buses(2, cache=cache)
            (cache / "rt50.asc").write_bytes(b"damaged")
            pd.testing.assert_frame_equal(datasets.rust_buses(2, cache=cache), first)
            served.unlink()
            pd.testing.assert_frame_equal(datasets.rust_buses(2, cache=cache), first)
        finally:
            server.shutdown()
