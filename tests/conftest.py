import json
import os
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import jax
import matplotlib
import pytest
from hypothesis import HealthCheck, settings

from structural import StructuralWarning, choice, datasets

matplotlib.use("agg")
settings.register_profile(
    "quick", max_examples=15, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
FIRMS = {"dannon": "A", "yoplait": "B", "hiland": "C", "weight": "D"}
LOGIT_TRUTH = {"price": -1.2, "quality": 0.7, "intercept[b]": 0.3, "intercept[c]": -0.4, "intercept[d]": 0.1}
MIXED_TRUTH = {k: v for k, v in LOGIT_TRUTH.items() if k != "price"} | {
    "log_mean[price]": 0.2,
    "log_sd[price]": 0.3,
    "sd[quality]": 0.6,
}
MIXED = choice.MixedLogit("price + quality", random={"price": "-lognormal", "quality": "normal"})


def pytest_configure(config):
    """Compilation is half of the work, so the workers and the processes that they start share what they compile."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="structural-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
    shortest = os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", float(shortest))


def pytest_collection_modifyitems(items):
    """The longest file starts first, so that no worker is left alone with it at the end."""
    items.sort(key=lambda item: item.path.name != "test_examples.py")


def long_data(table, **roles):
    usual = {"case": "case", "item": "item", "chosen": "chosen", "user": "user", "price": "price"}
    return choice.ChoiceData.from_long(table, **(usual | roles))


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/{name}, which is not part of the project")
    return SHARED / name


def reference(name):
    return next(case for case in json.loads(shared_file("reference/choice.json").read_text()) if case["id"] == name)


@contextmanager
def problems_allowed():
    """For fits that are short or rough on purpose. Anywhere else, a StructuralWarning fails the test."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", StructuralWarning)
        yield


@contextmanager
def compilations():
    """Collects one entry for each XLA compilation, in any thread."""
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Each compiled program takes memory maps, and Linux allows a process 65,530 of them."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")


@pytest.fixture(scope="session")
def yogurt():
    return choice.ChoiceData.from_wide(datasets.load("yogurt"), chosen="choice", user="id", price="price")


@pytest.fixture(scope="session")
def yogurt_logit(yogurt):
    return choice.Logit("price + feat", base="dannon").fit(yogurt, "mle")


@pytest.fixture(scope="session")
def _logit_table():
    return datasets.simulate_choices(choice.Logit("price + quality"), LOGIT_TRUTH, users=100, cases=6)


@pytest.fixture
def table(_logit_table):
    return _logit_table.copy()


@pytest.fixture(scope="session")
def mixed_data():
    return long_data(datasets.simulate_choices(MIXED, MIXED_TRUTH, users=400, cases=12))


@pytest.fixture(scope="session")
def mixed_fit(mixed_data):
    return MIXED.fit(mixed_data, "mle", simulations=200)
