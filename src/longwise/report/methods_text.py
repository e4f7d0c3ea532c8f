"""Generates the methods paragraph for a paper."""

from collections.abc import Iterator

import numpy as np

from longwise.arrays import BoolArray
from longwise.design import Design
from longwise.design.encoding.scope import format_count, format_level
from longwise.families.base import WEIGHTS_KEY
from longwise.families.dispersion import DISPERSION_PREDICTOR
from longwise.formula.expressions import bind_arguments, iterate_by_columns
from longwise.formula.smooths import SMOOTH_FUNCTION, parse_smooth_options
from longwise.inference.samples import MAX_R_HAT, MIN_ESS
from longwise.posterior.data_summary import (
    find_file_rows,
    find_used_rows,
)
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.result import Posterior
from longwise.report.event_text import format_event_sentences, format_missingness_sentence
from longwise.report.phrases import (
    MAX_LISTED_NAMES,
    format_assumptions,
    format_enumeration,
    format_family,
    format_group_structure,
    format_prior_group,
)
from longwise.report.privacy import PrivacyFilter

_SOFTWARE_NAMES = {"python": "Python", "numpy": "NumPy", "numba": "Numba"}

_ESTIMAND_SENTENCE = (
    "For each estimand we imputed the missing outcomes from the model under its stated strategy (Carpenter, Roger "
    "and Kenward, 2013), compared the arms in each imputed data set with adjustment for the subject-level "
    "covariates, and pooled by Rubin's rules with Barnard and Rubin's degrees of freedom; under a reference-based "
    "strategy that variance is information-anchored."
)


def _format_sampler(posterior: Posterior) -> str:
    settings = posterior.samples.settings
    if settings.method == "hmc":
        return "Hamiltonian Monte Carlo"
    is_count_model = posterior.design.responses[0].family.support == "count"
    return "Gibbs sampling" + " with Metropolis-Hastings steps" * is_count_model


def _format_prior_sentence(posterior: Posterior) -> str:
    priors, user_priors = posterior.priors, []
    for prior in priors[~priors["default"]].itertuples():
        group_suffix = format_prior_group(prior.key, posterior.design)
        user_priors.append(
            f"{prior.distribution} for {'the ' * (not prior.applies_to.startswith('all '))}{prior.applies_to}{group_suffix}"
        )
    defaults = "the software's defaults, which are scaled to the data"
    if not user_priors:
        return f"The priors were {defaults}."
    truncation_note = f"; and {len(user_priors) - MAX_LISTED_NAMES:,} more" * (
        len(user_priors) > MAX_LISTED_NAMES
    )
    defaults_note = f" All others were {defaults}." * bool(priors["default"].any())
    return f"The priors were {'; '.join(user_priors[:MAX_LISTED_NAMES])}{truncation_note}.{defaults_note}"


def _format_diagnostics_sentence(posterior: Posterior) -> str:
    summary, samples = posterior.summary, posterior.samples
    diagnostics = (
        f"the largest rank-normalised split R-hat was {summary['r_hat'].max():.3f}, and the smallest bulk and "
        f"tail effective sample sizes were {summary['ess_bulk'].min():,.0f} and {summary['ess_tail'].min():,.0f}"
    )
    if samples.settings.method == "hmc":
        diagnostics += f", with {format_count(samples.divergence_count, 'divergent transition')}"
    criteria = f"R-hat at most {MAX_R_HAT} and at least {MIN_ESS} effective draws"
    if posterior.converged:
        return f"Every parameter met the criteria for convergence ({criteria}): {diagnostics}."
    return f"THE CHAINS DID NOT CONVERGE ({criteria}, and no divergence): {diagnostics}."


def _format_smooths_sentence(design: Design) -> str:
    nodes = (node for equation in design.encoder.equations.values() for node in equation.iterate_variables())
    descriptions = []
    for node in dict.fromkeys(node for node in nodes if node.is_call_to(SMOOTH_FUNCTION)):
        options = parse_smooth_options(node)
        kind = f"Fourier series of period {options.period:g}" if options.period else "natural cubic spline"
        by_clause = f" by {options.by.label}" if options.by else ""
        descriptions.append(f"a {kind} in {bind_arguments(node)[0].label}{by_clause}")
    if not descriptions:
        return ""
    return (
        f"The predictors included {format_enumeration(descriptions)}, with an estimated penalty on curvature."
    )


def _format_grouped_terms_sentence(design: Design) -> str:
    nodes = (node for equation in design.encoder.equations.values() for node in equation.iterate_variables())
    labels = [node.label for node in nodes if any(iterate_by_columns(node))]
    return f"The terms included {format_enumeration(labels)}." if labels else ""


def _format_roles_sentence(design: Design) -> str:
    roles = design.roles
    clauses = [f"{roles.time} as the time"] * bool(roles.time)
    if roles.baseline is not None:
        clauses.append(f"{roles.time} = {format_level(roles.baseline)} as the baseline")
    clauses += [f"the levels of {roles.arm} as the arms"] * bool(roles.arm)
    return f"We took {format_enumeration(clauses)}." if clauses else ""


def _format_censoring_sentences(design: Design) -> Iterator[str]:
    for response in design.responses:
        if censored_count := int(response.family.is_censored(response.y, response.data).sum()):
            yield f"The likelihood took {format_count(censored_count, 'value')} of {response.name} as censored."


def _format_likelihood_sentences(design: Design, privacy_filter: PrivacyFilter) -> Iterator[str]:
    """Yield a sentence for each outcome's `dispersion` formula and `weights`."""
    for equation in {equation.location: equation for equation in design.encoder.equations.values()}.values():
        if formula := equation.spec.family_keys.get(DISPERSION_PREDICTOR.name):
            yield (
                f"The dispersion of {equation.name} had its own linear predictor, on the log scale, with the "
                f"formula ~ {' '.join(privacy_filter.redact_source(str(formula)).removeprefix('~').split())}."
            )
        if (weights := equation.family_data.get(WEIGHTS_KEY)) is not None:
            yield f"Each record's log likelihood for {equation.name} was multiplied by the frequency weight {weights}."


def _format_sample_size(context: EstimandContext, row_mask: BoolArray) -> str:
    subject_count = len(np.unique(context.subject_index[row_mask]))
    subject_text = f" of {format_count(subject_count, 'subject')}" * bool(context.design.subject)
    return format_count(np.count_nonzero(row_mask & find_file_rows(context.design)), "record") + subject_text


def _format_imputation_sentences(posterior: Posterior) -> Iterator[str]:
    design = posterior.design
    for covariate in (covariate for covariate in design.imputed_covariates if covariate.value_count):
        count = format_count(covariate.value_count, "subject" if covariate.is_subject_level else "row")
        yield (
            f"{covariate.name} was missing for {count}, was assumed to be missing at random, and was imputed "
            f"jointly by the model {design.encoder.equations[covariate.name].spec.formula}."
        )
    if (imputation_count := posterior.samples.imputation_count) > 1:
        yield (
            f"We fitted each of {imputation_count} multiply imputed data sets separately, judged convergence "
            "within each, and pooled their posterior draws with equal weights."
        )


def format_methods(posterior: Posterior, context: EstimandContext, privacy_filter: PrivacyFilter) -> str:
    """Return the methods paragraph for a paper. Only its formulas are redacted."""
    design, samples, versions = posterior.design, posterior.samples, posterior.versions
    chain_count, draw_count = samples.settings.chains, samples.values.shape[1]
    families: dict[str, list[str]] = {}
    for equation in design.encoder.equations.values():
        families.setdefault(format_family(equation), []).append(equation.name)
    outcomes = "; and ".join(f"{format_enumeration(names)} as {family}" for family, names in families.items())
    model_kind = "multivariate " * (len(design.analysis_responses) > 1) + (
        "joint" if design.events else "multilevel" if design.groups else "regression"
    )
    is_used = find_used_rows(design)
    sample_size = _format_sample_size(context, is_used)
    exclusion_note = (
        f"The data had {_format_sample_size(context, np.ones_like(is_used))}; those without an outcome value, "
        f"or with a missing covariate, did not contribute{' to the outcomes' * bool(design.events)}."
    )
    software = ", ".join(
        f"{name} {versions[key]}" for key, name in _SOFTWARE_NAMES.items() if key in versions
    )
    retry_note = (
        f" Earlier draws were discarded after a divergence ({format_count(samples.retry_count, 'time')})."
    )
    sentences = [
        f"We fitted a Bayesian {model_kind} model to {sample_size}, taking {outcomes}."
        if design.responses
        else "We fitted a Bayesian hazard regression model.",
        "" if is_used.all() or not design.responses else exclusion_note,
        *format_event_sentences(context),
        f"The linear predictors used {format_enumeration(design.covariates, 30)}."
        if design.covariates
        else "",
        f"The model had {format_enumeration(map(format_group_structure, design.groups.values()))}."
        if design.groups
        else "",
        _format_smooths_sentence(design),
        _format_grouped_terms_sentence(design),
        *_format_likelihood_sentences(design, privacy_filter),
        _format_roles_sentence(design),
        *format_assumptions(design),
        *_format_censoring_sentences(design),
        format_missingness_sentence(design),
        *_format_imputation_sentences(posterior),
        _ESTIMAND_SENTENCE * bool(posterior.model.estimand),
        _format_prior_sentence(posterior),
        f"We sampled the posterior by {_format_sampler(posterior)} in longwise {versions['longwise']} ({software}), "
        f"with {format_count(chain_count, 'chain')} of {draw_count:,} draws after warm-up "
        f"and the seed {samples.settings.seed}." + retry_note * bool(samples.retry_count),
        _format_diagnostics_sentence(posterior),
        "Estimates are posterior medians with 95% equal-tailed credible intervals, unless stated otherwise.",
    ]
    return " ".join(filter(None, sentences))
