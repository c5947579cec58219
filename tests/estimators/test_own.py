"""Estimators that users define."""

from dataclasses import replace

import numpy as np
import pytest

import ope_jax as ope
from tests.reference import random_log

STEP = ope.Weights("step", lambda view: view.log_weight, per_step=True)
REWARD = ope.Term("reward", lambda view: view.rewards)
OWN = ope.Estimator("own", (ope.WeightedMean(STEP, REWARD, normalised=True),), unbiased=True)
# Its names are those of built-in weights and terms, which it must not be confused with.
TEMPERED = ope.Estimator(
    "tempered",
    (ope.WeightedMean(STEP._replace(log=lambda view: view.log_weight / 2), REWARD, normalised=True),),
)


def running(episodes, scores, **options):
    return ope.Running.init(candidates=3, horizon=6, **options).update(episodes, scores).result()


def evaluated(*log, **options):
    return ope.evaluate(*log, **options).evidence.estimates


@pytest.mark.parametrize("interface", [ope.estimate, running, evaluated])
def test_every_interface_treats_them_as_built_in_ones(interface):
    episodes, scores = random_log(0, 300, spread=0.2, padding=-1.0)
    found = interface(episodes, scores, gamma=0.9, estimators=["wpdis", OWN, TEMPERED])
    for field in found.value, found.stderr, found.lower, found.verdict:
        np.testing.assert_allclose(field["own"], field["wpdis"], 1e-5)
    real = np.arange(6) < episodes.lengths[:, None]
    weights = np.exp(np.where(real, scores.logp - episodes.behavior_logp, 0).cumsum(-1) / 2)
    expected = (weights * episodes.rewards * real).sum(1) / weights.sum(1) @ 0.9 ** np.arange(6)
    np.testing.assert_allclose(found.value["tempered"], expected, 1e-4)
    assert (found.verdict["tempered"] >= ope.Verdict.CAUTION).all()
    assert (found.lower["tempered"] <= found.lower["wpdis"]).all()


def test_one_alone_leads_the_report():
    report = ope.evaluate(*random_log(0, 300, spread=0.2), gamma=0.9, estimators=TEMPERED, bootstrap=20)
    assert {each["estimator"] for each in report.to_dict()["candidates"]} == {"tempered"}
    assert "may be biased" in str(report) and "tempered" in report.to_html()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "wis"}, "'wis' is taken"),
        ({"name": "logged"}, "'logged' is taken"),
        ({"parts": OWN.parts[0]}, r"tuple of ope\.WeightedMean"),
        ({"needs": ("model",)}, "tuple of some of"),
        ({"needs": ("behavior_logp", "q")}, "needs a Q-model"),
        ({"parts": (OWN.parts[0]._replace(term=ope.Term("d", lambda view: view.residuals)),)}, 'add "q"'),
        (
            {"parts": (OWN.parts[0]._replace(term=ope.Term("g", lambda view: view.returns)),)},
            "term 'g' has shape",
        ),
        (
            {"parts": (OWN.parts[0]._replace(weights=STEP._replace(per_step=False)),)},
            r"expected \[episodes\]",
        ),
    ],
)
def test_a_faulty_one_is_told_what_is_wrong(change, message):
    episodes, scores = random_log(0)
    with pytest.raises(ope.InputError, match=message):
        ope.evaluate(episodes, ope.Scores(scores.logp), gamma=1, estimators=[replace(OWN, **change)])
