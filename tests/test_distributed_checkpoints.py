"""A fit that is stopped again and again ends where an unbroken one does, and takes up no other fit's checkpoint."""

import contextlib
import itertools
from functools import partial

import distributed_models as models
import numpy as np
import pandas as pd
import pytest
from conftest import MIXED, problems_allowed
from hypothesis import given
from hypothesis import strategies as st

import structural
from structural import DataError, choice, datasets, shopping
from structural.distributed import checkpoints
from structural.distributed.fingerprints import fingerprint
from structural.distributed.packing import pack, unpack
from structural.inference import chains
from structural.studies.starter import write_starter
from structural.studies.study import Study

VISITS = models.visits()
SVI = partial(structural.fit, models.penalised, VISITS, "svi", draws=200)


@pytest.fixture
def stop_often(monkeypatch, tmp_path):
    """Runs a fit that is interrupted at every `nth` save, until it ends. Returns it with the number of attempts."""

    def run(fit, nth):
        write, saves = checkpoints._File.write, itertools.count(1)

        def write_and_stop(self):
            write(self)
            if next(saves) % nth == 0:
                raise KeyboardInterrupt

        monkeypatch.setattr(checkpoints._File, "write", write_and_stop)
        monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)
        monkeypatch.setattr(checkpoints, "_LARGEST_SHARE_OF_TIME", np.inf)
        monkeypatch.setattr(chains, "_SECONDS_PER_TURN", 0)
        for attempt in range(1, 100):
            with contextlib.suppress(KeyboardInterrupt):
                return fit(checkpoint=tmp_path / "run"), attempt
        raise AssertionError("the fit makes no progress")

    return run


def assert_resumes(stop_often, fit, nth):
    with problems_allowed():
        expected, (found, attempts) = fit(), stop_often(fit, nth)
    assert attempts >= 3
    pd.testing.assert_frame_equal(found.summary(), expected.summary(), check_exact=True)
    assert found.findings == expected.findings


def test_nuts_resumes(stop_often):
    assert_resumes(stop_often, partial(structural.fit, models.penalised, VISITS, chains=3, warmup=100, draws=300), 4)


def test_the_hierarchical_sampler_resumes(stop_often, mixed_data):
    assert_resumes(stop_often, partial(MIXED.fit, mixed_data, chains=2, warmup=60, draws=70), 5)


def test_svi_resumes_within_a_round(stop_often):
    assert_resumes(stop_often, partial(SVI, max_steps=60), 11)


def test_minibatch_svi_resumes(stop_often):
    data = datasets.simulate_places(users=400, places=24).split(0.2)[0]
    model = shopping.TravelTimeFactorization(0, 0, random_distance=False, habits=False)
    assert_resumes(stop_often, partial(model.fit, data, progress=False), 5)


def test_another_fits_checkpoint_is_refused_and_kept(tmp_path):
    first = SVI(checkpoint=(path := tmp_path / "run"))
    saved, changed = path.read_bytes(), VISITS | {"y": np.append(VISITS["y"][:-1], VISITS["y"][-1] + 1)}
    others = {
        "'seed'": partial(SVI, seed=1),
        "'data'": partial(structural.fit, models.penalised, changed, "svi", draws=200),
        "'method'": partial(structural.fit, models.penalised, VISITS, draws=200),
        "'model'": partial(structural.fit, models.centred, VISITS, "svi", draws=200),
    }
    for words, other in others.items():
        with pytest.raises(DataError, match=f"another value of {words}"):
            other(checkpoint=path)
    assert path.read_bytes() == saved
    np.testing.assert_array_equal(SVI(checkpoint=str(path), progress=False).estimates.draws, first.estimates.draws)
    assert [file.name for file in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize("function", [models.penalised, models.capped])
def test_an_edited_function_is_refused(tmp_path, monkeypatch, function):
    fit = partial(structural.fit, function, VISITS, "svi", draws=200, checkpoint=tmp_path / "run")
    with problems_allowed():
        fit()
    monkeypatch.setattr(models, "PENALTY", 101)
    with pytest.raises(DataError, match="computes something else"):
        fit()


def test_bad_files_and_paths_are_refused(tmp_path, yogurt):
    SVI(checkpoint=(path := tmp_path / "run"))
    for content, words in ((path.read_bytes()[:-9], "is damaged"), (b"a,b\n1,2\n", "is no checkpoint")):
        path.write_bytes(content)
        with pytest.raises(DataError, match=words):
            SVI(checkpoint=path)
        assert path.read_bytes() == content
    for wrong, words in (
        (tmp_path, "must be a file name"),
        (tmp_path / "no/run", "folder that exists"),
        (True, "path"),
    ):
        with pytest.raises(DataError, match=words):
            SVI(checkpoint=wrong)
    with pytest.raises(DataError, match="applies to method='mcmc' and 'svi'"):
        choice.Logit("price").fit(yogurt, "mle", checkpoint=tmp_path / "other")


def test_a_failed_save_leaves_the_last_one_whole(tmp_path, monkeypatch):
    SVI(checkpoint=(path := tmp_path / "run"))
    saved = path.read_bytes()

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(checkpoints.os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        SVI(checkpoint=path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (saved, [path])


def test_a_study_names_its_checkpoint_beside_itself(tmp_path):
    path = write_starter(tmp_path)
    path.write_text(path.read_text().replace("[fit]", '[fit]\ncheckpoint = "run"'))
    (tmp_path / "run").write_text("notes")
    with pytest.raises(DataError, match="is no checkpoint"):
        Study.read(path).run()


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(st.recursive(_SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text("abc\n"), inner), max_leaves=8))
def test_packing_keeps_values_and_fingerprints_tell_them_apart(value):
    array = np.arange(6, dtype=np.float32).reshape(2, 3).T
    found, again = unpack(pack([value, array]))
    assert (found, again.dtype, again.tolist()) == (value, array.dtype, array.tolist())
    assert fingerprint([found, again]) == fingerprint([value, array]) != fingerprint([[value], array])
