"""The user's scikit-learn models, and the default for one step."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeRegressor

import ope_jax as ope
from ope_jax.worlds.catalog import mixtures, random_mdp, random_policy
from tests.analysts.tables import by_name, coupons, holds


def test_models_are_cloned_seeded_and_cross_fitted():
    frame, forest = coupons(1500), RandomForestRegressor(5)
    first, second = (ope.evaluate(frame, q=forest).to_dict() for _ in range(2))
    assert first == second and not hasattr(forest, "estimators_") and forest.random_state is None
    # A model that had seen a row would leave it no residual, and the estimate no spread to speak of.
    remembering, plain = (
        by_name(ope.evaluate(frame, q=q))["young"]["estimates"] for q in (KNeighborsRegressor(1), None)
    )
    assert remembering["dr"]["stderr"] > plain["wis"]["stderr"]
    assert holds(by_name(ope.evaluate(frame, q=LogisticRegression()))["young"], 0.35)


def test_a_regressor_gives_the_exact_value_over_many_steps():
    world = random_mdp(0, states=4, actions=2, horizon=4, stop=0.2, noise=0)
    behavior = random_policy(world, 1, 0.3)
    tables = mixtures(behavior, random_policy(world, 2, 2), [0.3, 1])
    episodes = world.sample(behavior, 20_000, 0)
    values = ope.evaluate(
        episodes, ope.Tabular(tables), gamma=0.9, q=DecisionTreeRegressor()
    ).evidence.estimates.value
    np.testing.assert_allclose([values["dm"], values["wdr"]], [world.values(tables, 0.9)] * 2, atol=0.02)


def test_a_regressor_takes_continuous_actions():
    x, dose = np.random.default_rng(0).random((2, 500))
    table = {
        "action": dose,
        "reward": x - (dose - x) ** 2,
        "behavior_logp": 0 * x + 1e-9,
        "obs": x,
        "choice_fit": x,
    }
    found = by_name(ope.evaluate(table, q=make_pipeline(PolynomialFeatures(), LinearRegression())))
    assert found["fit"]["estimates"]["dm"]["value"] == pytest.approx(x.mean(), abs=1e-3)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_classifier_undoes_confounding(steps):
    rng = np.random.default_rng(0)
    x = rng.normal(size=6000)
    treated = 1 * (rng.random(6000) < 1 / (1 + np.exp(-x / 2)))
    table = {
        "episode": np.arange(6000) // steps,
        "obs": x,
        "action": treated,
        "reward": 2 * x + treated,
        "choice_all": 0 * treated + 1,
    }
    report = ope.evaluate(table, gamma=1, q=None, behavior=LogisticRegression(), assume=["no_confounding"])
    assert holds(by_name(report)["all"], steps) and not holds(
        by_name(report)["all"], steps * table["reward"][treated > 0].mean()
    )


class Broken:
    def predict(self, x):
        return x


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"q": Broken()}, "no method fit"),
        ({"q": LinearRegression}, "pass an instance"),
        ({"q": KNeighborsRegressor(9999)}, "KNeighborsRegressor.predict failed"),
        ({"behavior": SVC()}, "no predict_proba"),
    ],
)
def test_a_model_that_will_not_do_is_named(options, message):
    with pytest.raises(ope.InputError, match=message):
        ope.evaluate(coupons(200).drop(columns="behavior_prob" if "behavior" in options else []), **options)


def test_the_default_for_one_step_learns_curves_and_does_no_harm_on_noise():
    rng = np.random.default_rng(0)
    x, actions, noise = rng.normal(size=(3000, 5)), rng.integers(0, 3, 3000), rng.normal(size=3000)
    table = {
        "obs": x,
        "action": actions,
        "behavior_prob": np.full(3000, 1 / 3),
        "choice_one": 0 * actions + 1,
    }
    for signal in 0 * noise, 2 * np.sin(2 * x[:, 0]) * actions + 2 * np.abs(x[:, 1]):
        log = ope.read(table | {"reward": signal + noise})
        assert (
            np.mean((ope.fit_q(log, gamma=1).score(log).q[0, :, 0] - signal) ** 2)
            < 0.005 + 0.1 * signal.var()
        )


@pytest.mark.parametrize("behavior", ["auto", make_pipeline(StandardScaler(), LogisticRegression())])
def test_quitting_smoking_adds_the_published_weight(data, behavior):
    frame = (
        pd.read_csv(data / "nhefs/NHEFS.csv").dropna(subset="wt82_71").assign(choice_quit=1, choice_smoke=0)
    )
    features = ["sex", "race", "age", "education", "smokeintensity", "smokeyrs", "exercise", "active", "wt71"]
    columns = {"action": "qsmk", "reward": "wt82_71", "observation": features}
    effect = ope.evaluate(frame, columns=columns, behavior=behavior, assume=["no_confounding"]).compare(
        "quit", "smoke"
    )
    print(effect)
    assert holds(effect, 3.44) and effect["better"] == "quit" and abs(effect["value"] - 3.44) < 0.53
