"""The methods paragraph's description of `weights` and `dispersion`."""

from known_posteriors import make_known_fit, make_visit_data


def test_methods_name_weights_and_dispersion_formula():
    fit = make_known_fit("y ~ z + (1 | id)", make_visit_data(), {}, weights="n", dispersion="site")
    fit.versions["longwise"] = "0"
    methods = fit.report().methods
    assert "multiplied by the frequency weight n." in methods
    assert (
        "The dispersion of y had its own linear predictor, on the log scale, with the formula ~ site."
        in methods
    )


def test_methods_name_within_and_between_terms():
    fit = make_known_fit("y ~ center(z, by=id) + mean(z, by=id) + (1 | id)", make_visit_data(), {})
    fit.versions["longwise"] = "0"
    assert "Thetermsincludedcenter(z,by=id)andmean(z,by=id)." in fit.report().methods.replace(" ", "")
