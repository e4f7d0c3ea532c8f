import numpy as np
import pandas as pd
import pytest
from known_posteriors import make_known_fit, make_visit_data

from longwise.errors import ModelError

VALUES = {"coefficient y Intercept": 1, "coefficient y week:arm[drug]": 0.5, "coefficient y age": 0.1}


@pytest.fixture(scope="module")
def data():
    rows = make_visit_data()
    return rows.assign(y=rows["y"].mask(rows.index % 7 == 0))


@pytest.fixture(scope="module")
def fit(data):
    return make_known_fit("y ~ week * arm + age + (1 | id)", data, VALUES, draws=50, jitter=0.001)


def get_lines(figure, gid=None):
    return [line.get_xydata() for line in figure.axes[0].lines if line.get_gid() == gid]


def test_parameter_draws_match_summary(fit):
    draws = fit.draws()
    assert draws.index.names == ["chain", "draw"]
    assert draws.mean().to_numpy() == pytest.approx(fit.summary["mean"])
    assert np.array_equal(fit.draws("age")["age"], draws["coefficient y age"])
    with pytest.raises(ModelError, match="no parameter 'agee'"):
        fit.draws("agee")


def test_quantity_draws_join_parameter_draws(fit):
    draws = fit.quantity(compare="arm", vary={"week": [2, 6]}, summary=False)
    joined = draws.join(fit.draws(["arm[drug]", "week:arm[drug]"]), on=["chain", "draw"])
    assert len(joined) == 200
    assert "estimate" not in joined
    expected = joined["arm[drug]"] + joined["week"] * joined["week:arm[drug]"]
    assert joined["value"].to_numpy() == pytest.approx(expected.to_numpy())


def test_covariance_draws_match_their_summary(fit):
    draws = fit.covariance(times=[0, 2], summary=False)["value"].to_numpy().reshape(-1, 100)
    assert np.median(draws, axis=1) == pytest.approx(fit.covariance(times=[0, 2])["estimate"])


def test_profile_shows_model_and_observed_means(data, fit):
    figure, weeks = fit.plot(), np.array([0, 2, 4, 6])
    observed = data.groupby(["arm", "week"])["y"].mean()
    for index, arm in enumerate(["control", "drug"]):
        expected = 1 + 0.1 * data["age"].mean() + 0.5 * index * weeks
        assert get_lines(figure)[index] == pytest.approx(np.c_[weeks, expected], abs=0.03)
        assert get_lines(figure, "observed")[index] == pytest.approx(np.c_[weeks, observed[arm]])


@pytest.mark.parametrize(
    "keys", [{"observed": False}, {"compare": "arm"}, {"at": {"age": 20}}, {"slope": "age"}]
)
def test_observed_means_are_omitted_where_not_comparable(fit, keys):
    assert not get_lines(fit.plot(**keys), "observed")


def test_conditional_effect_spans_covariate_range(data, fit):
    figure = fit.plot("effects", "age", by="arm", at={"week": 4})
    for index, (x, y) in enumerate(line.T for line in get_lines(figure)):
        assert [x[0], x[-1]] == pytest.approx([data["age"].min(), data["age"].max()])
        assert y == pytest.approx(1 + 0.1 * x + 2 * index, abs=0.03)
    assert not get_lines(figure, "observed")


def test_x_is_horizontal_axis_also_when_by_is_time(data, fit):
    lines = get_lines(fit.plot("effects", "age", by="week"))
    assert [line[-1, 0] for line in lines] == pytest.approx([data["age"].max()] * 4)


def test_contrast_names_its_reference(fit):
    assert [text.get_text() for text in fit.plot(compare="arm").legends[0].get_texts()] == ["drug vs control"]


def test_continuous_covariate_has_binned_proportions(data):
    rows = data.assign(trials=data["n"] + data["m"])
    fit = make_known_fit("m ~ age + (1 | id)", rows, {}, family="binomial", trials="trials")
    (points,) = get_lines(fit.plot("effects", "age"), "observed")
    bins = rows.assign(proportion=rows["m"] / rows["trials"]).groupby(pd.qcut(rows["age"], 8))
    assert points == pytest.approx(bins[["age", "proportion"]].mean().to_numpy())


def test_text_visits_are_in_chronological_order(data):
    rows = data.assign(visit=data["week"].map(lambda week: f"Week {2 * week:g}"), y=np.exp(data["y"]))
    fit = make_known_fit("y ~ visit * arm + (1 | id)", rows, {}, family="log_normal")
    expected = rows[rows["arm"] == "control"].groupby("week")["y"].mean()
    points = get_lines(fit.plot(), "observed")[0]
    assert points[np.argsort(points[:, 0])] == pytest.approx(np.c_[range(4), expected])


def test_forest_shows_coefficients_or_quantity(fit):
    labels = [label.get_text() for label in fit.plot("forest").axes[0].get_yticklabels()]
    assert labels == ["week", "arm[drug]", "age", "week:arm[drug]"]
    figure = fit.plot("forest", compare="arm", by="week")
    assert get_lines(figure)[0][:, 0] == pytest.approx([0, 1, 2, 3], abs=0.01)
    assert "week 6" in figure.axes[0].get_yticklabels()[-1].get_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["age"], "kind must be one of"),
        (["effects"], "name a covariate"),
        (["effects", "agee"], "no covariate"),
    ],
)
def test_invalid_plot_is_refused(fit, arguments, message):
    with pytest.raises(ModelError, match=message):
        fit.plot(*arguments)
