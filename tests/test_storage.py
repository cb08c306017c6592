"""What is saved comes back whole; what cannot be read says so."""

import contextlib
import json
import zipfile

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from conftest import FIRMS, ROOT, long_data, problems_allowed

import structural
from structural import DataError, causal, choice
from structural import counterfactual as cf


def reloaded(result, tmp_path, **options):
    structural.save(result, tmp_path / "saved")
    return structural.load(tmp_path / "saved", **options)


def rewritten(path, edit):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["manifest.json"] = edit(members["manifest.json"].decode()).encode()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


PRIORS = {
    "price": dist.TruncatedNormal(-1.0, 1.0, high=0.0),
    "sd": dist.TransformedDistribution(dist.Normal(), [dist.transforms.ExpTransform()]),
    "corr": dist.LKJCholesky(2, 2.0),
}
MODELS = [
    (choice.Logit("price + price:income + scale(quality) + size + I(quality ** 2):C(season) | income"), "svi"),
    (choice.NestedLogit("price + quality", {"x/1": ["a", "b"], "y": ["c"], "z": ["d"]}, bounded=False), "mle"),
    (choice.Logit("price", instruments=["cost"]), "mle"),
    (
        choice.MixedLogit(
            "price + quality", {"quality": "normal", "intercept[b]": "normal"}, correlated=True, priors=PRIORS
        ),
        "mcmc",
    ),
]


@pytest.mark.parametrize(("model", "method"), MODELS)
def test_a_loaded_fit_answers_as_the_original_did(table, tmp_path, model, method):
    rng = np.random.default_rng(0)
    table["size"] = pd.Categorical(rng.choice(["small", "größer"], len(table)), ["small", "größer"])
    table = table.assign(income=table["user"] / 100, cost=table["price"] + rng.random(len(table)), secret="private")
    table = table.assign(season=pd.Timestamp("2020-01-01") + pd.to_timedelta(table["case"] % 2, "D"))
    data = long_data(table.assign(user="u" + table["user"].astype(str), case=table["case"] % 6))
    with problems_allowed():
        fit = model.fit(data, method, warmup=100, draws=100)
        loaded = reloaded(fit, tmp_path)
        answers = [cf.evaluate(each, cf.PriceChange(relative=0.1), draws=10).summary() for each in (fit, loaded)]
        refitted = loaded.model.fit(data, method, warmup=100, draws=100)
    pd.testing.assert_frame_equal(*answers)
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())
    pd.testing.assert_frame_equal(refitted.summary(), fit.summary())
    pd.testing.assert_frame_equal(loaded.predict(), fit.predict(data))
    assert loaded.idata.posterior.equals(fit.idata.posterior)
    assert (repr(loaded), loaded.diagnostics()) == (repr(fit), fit.diagnostics())
    assert b"private" not in (tmp_path / "saved").read_bytes()


def test_other_results_survive(yogurt_logit, tmp_path):
    for result in (
        cf.evaluate(yogurt_logit, cf.Merger("A", "B"), supply=cf.Bertrand(FIRMS), outside_share=0.6),
        cf.optimal_prices(yogurt_logit, ["dannon"], {"dannon": 4.0}, outside_share=0.6),
        yogurt_logit.posterior_predictive(),
    ):
        loaded = reloaded(result, tmp_path)
        pd.testing.assert_frame_equal(loaded.summary(), result.summary())
        assert loaded.plot().axes


def test_a_users_own_model_is_passed_in_again(tmp_path):
    def model(data):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal()), data["scale"]), obs=data["y"])

    fit = structural.fit(model, {"y": np.linspace(0, 1, 50), "scale": 2.0}, "mle")
    bare = reloaded(fit, tmp_path)
    pd.testing.assert_frame_equal(bare.summary(), fit.summary())
    with pytest.raises(DataError, match="model=fn"):
        bare.posterior_predictive()
    pd.testing.assert_frame_equal(
        reloaded(fit, tmp_path, model=model).posterior_predictive().summary(), fit.posterior_predictive().summary()
    )
    with pytest.raises(DataError, match="Pass the one that was fitted"):
        reloaded(fit, tmp_path, model=lambda data: numpyro.sample("other", dist.Normal()))


def test_a_table_keeps_its_intervals(yogurt_logit, tmp_path):
    table = yogurt_logit.elasticities()
    loaded = reloaded(table, tmp_path)
    pd.testing.assert_frame_equal(loaded, table)
    pd.testing.assert_frame_equal(loaded.summary(), table.summary())


def test_a_file_of_format_1_still_opens():
    fit = structural.load(ROOT / "tests/saved/format_1_mixed_logit.structural")
    expected = json.loads((ROOT / "tests/saved/format_1_mixed_logit.json").read_text())
    assert fit.summary()["estimate"].to_dict() == pytest.approx(expected["estimates"])
    change = (
        cf.evaluate(fit, cf.PriceChange(relative={"alto": 0.1}), draws=0).summary().loc[("share", "alto"), "change"]
    )
    assert change == pytest.approx(expected["share_change"], rel=1e-3)


def test_unreadable_files_get_a_clear_error(yogurt_logit, tmp_path):
    path = tmp_path / "fit"
    structural.save(yogurt_logit, path)
    whole = path.read_bytes()
    flipped = whole[:50_000] + bytes([whole[50_000] ^ 1]) + whole[50_001:]
    for content in (whole[: len(whole) // 2], flipped, b"", b"a,b\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(DataError, match="damaged, or was not written"):
            structural.load(path)
    path.write_bytes(whole)
    with pytest.raises(DataError, match=r"format 2.*Upgrade"):
        structural.load(rewritten(path, lambda text: text.replace('"version": 1', '"version": 2')))


def test_a_damaged_directory_a_foreign_archive_and_a_later_class_get_a_clear_error(tmp_path):
    path = tmp_path / "saved"
    structural.save(causal.iv({"y": np.arange(9.0) ** 2, "x": np.arange(9.0)}, "y ~ x"), path)
    whole, expected = path.read_bytes(), structural.load(path).summary()
    for place in range(len(whole) - 90, len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with contextlib.suppress(DataError):
            pd.testing.assert_frame_equal(structural.load(path).summary(), expected)
    np.savez(tmp_path / "other.npz", values=np.ones(3))
    with pytest.raises(DataError, match="not written by"):
        structural.load(tmp_path / "other.npz")
    path.write_bytes(whole)
    rewritten(path, lambda text: text.replace("IVEstimate", "Later").replace(f'"{structural.__version__}"', '"9.0"'))
    with pytest.raises(DataError, match=r"structural 9\.0 saved it"):
        structural.load(path)


def test_an_edited_file_cannot_run_code(table, tmp_path):
    path, made = tmp_path / "fit", tmp_path / "made"
    fit = choice.Logit("log(price)").fit(long_data(table), "mle")
    for old, new in (
        ('"log(price)"', f"\"open('{made}', 'w')\""),
        ('"log"', '"load"'),
        ('"choice.Logit"', '"subprocess.Popen"'),
    ):
        structural.save(fit, path)
        with pytest.raises(DataError, match=r"not allowed|damaged"):
            structural.load(rewritten(path, lambda text, old=old, new=new: text.replace(old, new))).predict()
    assert not made.exists()


def test_a_failed_save_leaves_the_earlier_file_whole(yogurt_logit, tmp_path, monkeypatch):
    path = tmp_path / "fit"
    path.write_bytes(b"earlier")

    def full_disk(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(OSError, match="No space"):
        structural.save(yogurt_logit, path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"earlier"
