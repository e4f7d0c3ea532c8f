"""The equivalents of other tools' family names, for R's family objects and for error messages."""

import re

# Keys are lowercase and have no punctuation. They come from brms, glmmTMB, Bambi, lme4 and Stata.
_NAMES_BY_FAMILY = {
    "gaussian": ("normal",),
    "student_t": ("student", "t", "tfamily"),
    "log_normal": ("lognormal",),
    "hurdle_gamma": ("zigamma", "zeroinflatedgamma"),
    "hurdle_log_normal": ("hurdlelognormal",),
    "beta": ("betafamily", "betar"),
    "ordered_beta": ("ordbeta", "ordbetareg"),
    "negative_binomial": ("negbinomial", "nbinom2", "nbinom", "negbin", "nb", "nbinomial"),
    "zero_inflated_poisson": ("zip", "zipoisson"),
    "zero_inflated_negative_binomial": ("zeroinflatednegbinomial", "zinb", "zinegbinomial"),
    "hurdle_negative_binomial": ("hurdlenegbinomial",),
    "bernoulli": ("logistic", "logit", "binary"),
    "beta_binomial": ("betabinom",),
    "ordinal": ("cumulative", "ologit", "polr"),
    "nominal": ("categorical", "multinomial", "multinom", "mlogit"),
}
_ADVICE_BY_NAME = {
    **{
        f"truncated{name}": f'With a zero part, write family = "hurdle_{family}". Without one, write '
        f'family = "{family}" and truncate_below = 1.'
        for name, family in (("poisson", "poisson"), ("nbinom2", "negative_binomial"))
    },
    **dict.fromkeys(
        ("nbinom1", "nbinom12", "quasipoisson"),
        'The closest is family = "negative_binomial", a different model whose variance is mean + mean^2 / shape.',
    ),
    **dict.fromkeys(
        ("zerooneinflatedbeta", "zeroinflatedbeta", "xbeta"),
        'The closest is family = "ordered_beta", a different model in which one predictor also determines the '
        "probabilities of the bounds.",
    ),
    **dict.fromkeys(
        ("sratio", "cratio", "acat"),
        'The closest is family = "ordinal", a different model with cumulative probabilities.',
    ),
    **{link: f'Write family = "bernoulli" and link = "{link}".' for link in ("probit", "cloglog")},
    "quasibinomial": 'The closest is family = "beta_binomial", a different model of overdispersed successes.',
    "tweedie": 'The closest is family = "hurdle_gamma", a different model with a separate predictor for zeros.',
    "exponential": 'Write family = "gamma", with shape = "fixed(value=1)" under [priors].',
    "geometric": 'Write family = "negative_binomial", with shape = "fixed(value=1)" under [priors].',
}


def _normalize_family_name(name: str) -> str:
    return re.sub(r"\(.*|[^a-z0-9]", "", name.lower())


def find_equivalent_family(name: str, family_names: tuple[str, ...]) -> str | None:
    """Return the one of `family_names` that has the likelihood that another tool calls `name`, if any."""
    key = _normalize_family_name(name)
    return next(
        (
            family
            for family in family_names
            if key in (family.replace("_", ""), *_NAMES_BY_FAMILY.get(family, ()))
        ),
        None,
    )


def get_family_advice(name: str, family_names: tuple[str, ...]) -> str:
    """Return a sentence on the equivalent of `name`, such as "nbinom2" or "Gamma()"; empty if there is none."""
    if family := find_equivalent_family(name, family_names):
        return f'Write family = "{family}".'
    return _ADVICE_BY_NAME.get(_normalize_family_name(name), "")
