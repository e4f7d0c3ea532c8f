"""A reference implementation of each family, from SciPy's distributions and independent of longwise's formulas."""

import numpy as np
from scipy import stats
from scipy.special import expit, log_expit, log_softmax


class ZeroModifiedDistribution:
    def __init__(self, count_distribution, zero_log_odds, is_hurdle):
        self.count_distribution, self.zero_log_odds, self.is_hurdle = (
            count_distribution,
            zero_log_odds,
            is_hurdle,
        )
        self.log_scale = log_expit(-zero_log_odds) - (count_distribution.logsf(0) if is_hurdle else 0)

    def logpmf(self, y):
        log_count_probability = self.log_scale + self.count_distribution.logpmf(y)
        log_zero_probability = (
            log_expit(self.zero_log_odds)
            if self.is_hurdle
            else np.logaddexp(log_expit(self.zero_log_odds), log_count_probability)
        )
        return np.where(y == 0, log_zero_probability, log_count_probability)

    def sf(self, y):
        return np.where(y < 0, 1, np.exp(self.log_scale) * self.count_distribution.sf(y))

    def cdf(self, y):
        return 1 - self.sf(y)


LATENT_DISTRIBUTIONS = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}


class SemicontinuousDistribution:
    def __init__(self, positive_distribution, zero_log_odds):
        self.positive_distribution, self.zero_log_odds = positive_distribution, zero_log_odds

    def logpdf(self, y):
        log_density = self.positive_distribution.logpdf(np.where(y == 0, 1, y))
        return np.where(y == 0, log_expit(self.zero_log_odds), log_expit(-self.zero_log_odds) + log_density)


class OrderedBetaDistribution:
    def __init__(self, beta_distribution, eta, cutpoints):
        self.beta_distribution, self.categories = beta_distribution, OrdinalDistribution(eta, cutpoints)

    def logpdf(self, y):
        lower, upper = self.beta_distribution.support()
        category = 1 + (y > lower) + (y >= upper)
        return self.categories.logpmf(category) + np.where(category == 2, self.beta_distribution.logpdf(y), 0)


class NominalDistribution:
    """The multinomial logit distribution over the categories 1, 2, 3 and so on."""

    def __init__(self, eta):
        self.log_probabilities = log_softmax(np.broadcast_arrays(0.0, *eta), axis=0)

    def logpmf(self, y):
        return np.choose(np.asarray(y, int) - 1, self.log_probabilities)


class OrdinalDistribution:
    """The cumulative link distribution over the categories 1, 2, 3 and so on."""

    def __init__(self, eta, cutpoints, link="logit"):
        self.eta, self.edges, self.link = eta, np.array([-np.inf, *np.ravel(cutpoints), np.inf]), link

    def _get_residual(self, y):
        return self.edges[np.clip(y, 0, len(self.edges) - 1).astype(int)] - self.eta

    def logpmf(self, y):
        latent, lower, upper = (
            LATENT_DISTRIBUTIONS[self.link],
            self._get_residual(y - 1),
            self._get_residual(y),
        )
        return np.log(
            np.where(lower > 0, latent.sf(lower) - latent.sf(upper), latent.cdf(upper) - latent.cdf(lower))
        )


def make_reference_distribution(name, eta, parameters, data, link="logit", bounds=(0, 1)):
    if name in ("hurdle_gamma", "hurdle_log_normal"):
        positive_distribution = make_reference_distribution(
            name.removeprefix("hurdle_"), eta, parameters, data
        )
        return SemicontinuousDistribution(positive_distribution, eta[1])
    for prefix in ("zero_inflated_", "hurdle_"):
        if name.startswith(prefix):
            count_distribution = make_reference_distribution(name.removeprefix(prefix), eta, parameters, data)
            return ZeroModifiedDistribution(count_distribution, eta[1], prefix == "hurdle_")
    first_parameter, mean = parameters[0] if len(parameters) else None, np.exp(np.minimum(eta[0], 700))
    return {
        "gaussian": lambda: stats.norm(eta[0], data.get("known_sd", first_parameter)),
        "student_t": lambda: stats.t(parameters[1], eta[0], first_parameter),
        "log_normal": lambda: stats.lognorm(first_parameter, scale=mean),
        "gamma": lambda: stats.gamma(first_parameter, scale=mean / first_parameter),
        "poisson": lambda: stats.poisson(mean),
        "negative_binomial": lambda: stats.nbinom(
            first_parameter, first_parameter / (first_parameter + mean)
        ),
        "bernoulli": lambda: stats.bernoulli(LATENT_DISTRIBUTIONS[link].cdf(eta[0])),
        "binomial": lambda: stats.binom(data["trials"], LATENT_DISTRIBUTIONS[link].cdf(eta[0])),
        "beta_binomial": lambda: stats.betabinom(
            np.int64(data["trials"]), *_get_beta_parameters(eta[0], first_parameter)
        ),
        "beta": lambda: stats.beta(
            *_get_beta_parameters(eta[0], first_parameter), bounds[0], bounds[1] - bounds[0]
        ),
        "ordered_beta": lambda: OrderedBetaDistribution(
            make_reference_distribution("beta", eta, parameters, data, bounds=bounds), eta[0], parameters[1:]
        ),
        "ordinal": lambda: OrdinalDistribution(eta[0], parameters, link),
        "nominal": lambda: NominalDistribution(eta),
    }[name]()


def _get_beta_parameters(eta, shape):
    return shape * expit(eta), shape * expit(-eta)


def compute_family_log_likelihood(family, y, eta, parameters, data):
    """Return the weighted reference log likelihood. Only the name and the settings of `family` are read."""
    if family.predictor_names[-1] == "dispersion":
        eta, parameters = eta[:-1], [np.exp(eta[-1]), *parameters]
    if family.name in ("ordinal", "nominal"):
        y = np.searchsorted(family.scores, y) + 1
    bounds = getattr(family.unwrapped, "bounds", (0, 1))
    log_likelihood = compute_reference_log_likelihood(
        family.name, y, eta, parameters, data, link=family.link, bounds=bounds
    )
    return data.get("weights", 1) * log_likelihood


def compute_reference_log_likelihood(name, y, eta, parameters, data, **settings):
    reference = make_reference_distribution(name, eta, parameters, data, **settings)
    discrete_step = 1 * hasattr(reference, "logpmf")
    log_likelihood = reference.logpmf(y) if discrete_step else reference.logpdf(y)
    if not any("censor" in key or "truncate" in key for key in data):
        return log_likelihood

    def compute_log_probability(lower, upper):
        survival_difference, cdf_difference = (
            reference.sf(lower - discrete_step) - reference.sf(upper),
            reference.cdf(upper) - reference.cdf(lower - discrete_step),
        )
        with np.errstate(all="ignore"):
            return np.log(
                np.where(reference.sf(lower - discrete_step) < 0.5, survival_difference, cdf_difference)
            )

    lower, upper = data.get("truncate_below", -np.inf), data.get("truncate_above", np.inf)
    censoring_code = data.get("censored", 0) + data.get("right_censored", 0) - data.get("left_censored", 0)
    is_left_censored, is_right_censored = (
        y <= data.get("censor_below", -np.inf),
        y >= data.get("censor_above", np.inf),
    )
    log_likelihood = np.where(
        is_left_censored | (censoring_code == -1), compute_log_probability(lower, y), log_likelihood
    )
    log_likelihood = np.where(
        is_right_censored | (censoring_code == 1), compute_log_probability(y, upper), log_likelihood
    )
    log_likelihood = np.where(
        censoring_code == 2,
        compute_log_probability(y, np.minimum(upper, data.get("censored_to", np.inf))),
        log_likelihood,
    )
    return log_likelihood - compute_log_probability(lower, upper)
