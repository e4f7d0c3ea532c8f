"""The trial's model as an expert would tune it in PyMC: partial centring, pooled units and whitened coefficients.

It is sampled by nutpie through Numba. There are six visits and six latent series; Sigma, L, A and D are the paper's.
"""

import exchange
import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
import trial_data
from nutpie.compiled_pyfunc import from_pyfunc

TUNE = 300
# approximate pilot estimates, which affect the speed but not the posterior
VARIANCE, AUTOCORRELATION, MAIN = 1.6, 0.7, 1.3


def invert_triangular(factor):
    """PyTensor turns inv(C) @ x into LU solves, which are far slower than this product."""
    return pt.linalg.solve_triangular(factor, pt.identity_like(factor), lower=True)


def add_inverse_wishart_factor(name, df, p):
    """Return the Cholesky factor of a covariance with an inverse Wishart(df, I) prior, which PyMC lacks."""
    log_sd, off_diagonal = (
        pm.Flat(f"{name}_log_sd", shape=p),
        pm.Flat(f"{name}_below", shape=p * (p - 1) // 2),
    )
    factor = pt.exp(log_sd)[:, None] * pt.eye(p)[np.tril_indices(p, -1)].set(off_diagonal)
    pm.Potential(name, -df * log_sd.sum() - (invert_triangular(factor) ** 2).sum() / 2)
    return factor


def add_partial_centring(name, sd, weight, site_mean):
    """Return `shift` and `shrinkage_weight`, for effects of the form mean + sd * (shift - shrinkage_weight * mean).

    The parameterisation is non-centred at `weight` = 0, and approaches the centred one as `weight` grows.
    """
    conditional_sd = 1 / pt.sqrt(1 + weight * sd * sd)
    pm.Potential(f"{name}_jacobian", pt.log(conditional_sd).sum())
    shrinkage_weight = conditional_sd * conditional_sd * sd * weight
    return shrinkage_weight * site_mean + conditional_sd * pm.Flat(
        f"z_{name}", shape=weight.shape
    ), shrinkage_weight


def compute_unit_sites(data):
    """Return the precision and the mean of a Gaussian approximation to each unit's likelihood in its log rates."""
    weight = data.acts + 0.3
    return weight, np.log(weight) - 0.3 / weight


def compute_visit_sites(data):
    """Return the precision and the mean of a Gaussian approximation for each state: (visits, series, subjects)."""
    visit_index, visit_count, size = (
        data.time * data.subjects + data.subject,
        6 * data.subjects,
        data.by_type.sum(1),
    )
    (unit_weight, unit_site_mean), (w, h) = compute_unit_sites(data), np.zeros((2, 6, visit_count))
    w[:2, visit_index] = data.counts + 0.3
    h[:2, visit_index] = w[:2, visit_index] * np.log(w[:2, visit_index]) - 0.3
    for kind, act in np.ndindex(2, 2):
        weight = (data.by_type[:, kind] / size) ** 2 / (1 / unit_weight[act] + VARIANCE / size)
        value = unit_site_mean[act] - MAIN * data.main - np.log(size) - VARIANCE / 2 * (1 - 1 / size)
        w[2 + 2 * kind + act] = np.bincount(visit_index[data.row], weight, visit_count)
        h[2 + 2 * kind + act] = np.bincount(visit_index[data.row], weight * value, visit_count)
    return [array.reshape(6, 6, -1).swapaxes(0, 1).copy() for array in (w, h / np.maximum(w, 1e-9))]


def add_coefficients(data, weight):
    """Return alpha, whitened for each series by its generalised least squares precision, and X alpha."""
    term_count = len(data.terms)
    X = np.zeros((6 * data.subjects, term_count))
    X[data.time * data.subjects + data.subject] = data.X
    K = 2 * VARIANCE * AUTOCORRELATION ** abs(np.arange(6) - np.arange(6)[:, None])
    Xi = X.reshape(6, data.subjects, -1).swapaxes(0, 1)
    precision = [
        (Xi.mT @ np.linalg.solve(K + np.eye(6) / (series_weight.T[:, None] + 1e-9), Xi)).sum(0)
        for series_weight in weight.swapaxes(0, 1)
    ]
    whiten = np.linalg.inv(np.linalg.cholesky(precision + np.eye(term_count) / 10)).mT
    alpha = (whiten * pm.Flat("alpha_white", shape=(6, term_count))[:, None]).sum(2)
    pm.Potential("alpha", pm.logp(pm.Normal.dist(0, 10**0.5), alpha).sum())
    return alpha, (alpha @ X.T.copy()).reshape((6, 6, data.subjects)).swapaxes(0, 1)


def add_latent_process(subject_count, weight, site_mean, A, sigma_factor, L):
    def advance_state(
        shift, shrinkage_weight, sd, off_diagonal, previous_state, A
    ):  # a body unrolled over series exhausts Numba's compiler
        mean = A * previous_state + off_diagonal @ (shift - shrinkage_weight * A * previous_state)
        return mean + sd * (shift - shrinkage_weight * mean)

    first_factor = pt.linalg.cholesky(L)
    factors = pt.stack([first_factor] + 5 * [sigma_factor])
    sd = (factors * np.eye(6)).sum(2, keepdims=True)
    steps = [*add_partial_centring("visit", sd, weight, site_mean), sd, factors * np.tri(6, k=-1)]
    beta = pytensor.scan(advance_state, steps, pt.zeros((6, subject_count)), A[:, None], return_updates=False)
    innovations = (beta[1:] - A[:, None] * beta[:-1]).swapaxes(0, 1).reshape((6, 5 * subject_count))
    squares = ((invert_triangular(first_factor) @ beta[0]) ** 2).sum() + (
        (invert_triangular(sigma_factor) @ innovations) ** 2
    ).sum()
    pm.Potential("visits", -squares / 2)
    return beta


def select_states(data, eta, rows, first_series):
    index = (data.time[rows] * 6 + first_series + np.arange(2)[:, None]) * data.subjects + data.subject[rows]
    return eta[index.ravel()].reshape(index.shape)


def add_unit_effects(data, eta, main, factor):
    """Return the units' log rates.

    A pool's mean effect has covariance D / size, and the deviations from it are non-centred.
    """
    pool, pool_count, size = data.unlisted_pool, len(data.pool_row), data.by_type.sum(1)
    member_effects = factor @ pm.Normal("z_unlisted", shape=(2, len(pool)))
    rates = pt.exp(
        select_states(data, eta, data.pool_row[pool], 2 + 2 * data.unlisted_negative) + member_effects
    )
    indices = (np.arange(4)[:, None] * pool_count + pool).ravel()
    sums = (
        pt.zeros(4 * pool_count)[indices]
        .inc(pt.concatenate([rates, member_effects]).ravel())
        .reshape((4, pool_count))
    )
    listed = select_states(data, eta, data.listed_row, 2 + 2 * data.listed_negative)
    mean = pt.concatenate([listed, pt.log(sums[:2]) - sums[2:] / size[-pool_count:]], 1) + main * data.main
    sd = pt.diag(factor)[:, None] * size**-0.5
    shift, shrinkage_weight = add_partial_centring("unit", sd, *compute_unit_sites(data))
    effects = sd * (shift - shrinkage_weight * mean)
    pm.Potential("units", -((invert_triangular(factor) @ effects) ** 2 * size).sum() / 2)
    return mean + effects


def add_likelihood(data, eta, acts):
    partners = select_states(data, eta, np.arange(len(data.time)), 0)
    pm.Potential("partners", (data.counts * partners - pt.exp(partners)).sum())
    pm.Potential("acts", (data.acts * acts - pt.exp(acts)).sum())
    baseline_rows, risky_units = np.flatnonzero(data.time == 0), np.flatnonzero(data.risky)
    rates = (
        pt.exp(select_states(data, eta, baseline_rows, 0)).sum(0),
        pt.zeros(data.subjects)[data.subject[data.row[risky_units]]].inc(pt.exp(acts[1][risky_units])),
    )
    pm.Potential("enrolled", -sum(pt.log(-pt.expm1(-rate)).sum() for rate in rates))


def compute_sds_and_correlations(covariance, p):
    sd, (a, b) = pt.sqrt(pt.diag(covariance)), np.tril_indices(p)
    return pt.where(a == b, sd[a], covariance[a, b] / sd[a] / sd[b])


def build_model(data):
    """Return the model, and the quantities of `trial_data.list_labels`."""
    weight, site_mean = compute_visit_sites(data)
    with pm.Model(check_bounds=False) as model:
        alpha, fixed = add_coefficients(data, weight)
        main, A = pm.Normal("main", 0, 10**0.5), pm.Uniform("A", -1, 1, shape=6)
        sigma_factor, unit_factor = (
            add_inverse_wishart_factor("Sigma", 8, 6),
            add_inverse_wishart_factor("D", 4, 2),
        )
        L = sigma_factor @ sigma_factor.T / (1 - pt.outer(A, A))
        eta = (
            add_latent_process(data.subjects, weight, site_mean - fixed, A, sigma_factor, L) + fixed
        ).ravel()
        add_likelihood(data, eta, add_unit_effects(data, eta, main, unit_factor))
    covariance_summaries = (
        compute_sds_and_correlations(L, 6),
        compute_sds_and_correlations(unit_factor @ unit_factor.T, 2),
    )
    return model, pt.concatenate([alpha.T.ravel(), main[None], A, *covariance_summaries])


def compile_functions(model, reported, start):
    """The log density with its gradient, and the reported quantities, each of one flat vector."""
    logp = pytensor.graph.rewrite_graph(model.logp(), include=["canonicalize", "stabilize"])
    gradient = pt.concatenate([array.ravel() for array in pytensor.grad(logp, model.value_vars)])
    graphs = [logp, gradient, *model.replace_rvs_by_values([reported])]
    (logp, gradient, reported), flat = pm.pytensorf.join_nonshared_inputs(start, graphs, model.value_vars)
    density = pm.pytensorf.compile([flat], [logp, gradient], mode="NUMBA").vm.jit_fn
    return density, pm.pytensorf.compile([flat], reported, mode="FAST_COMPILE")


def sample_posterior(model, reported, start, draws, seed):
    """Sample, and store only `reported`. nutpie's wrapper for PyMC would store every free variable."""
    (density, summary), timestamps = compile_functions(model, reported, start), []
    initial_position = np.concatenate([np.ravel(start[variable.name]) for variable in model.value_vars])
    density(initial_position)

    def evaluate_density(position):
        value, gradient = density(position)
        return float(value), gradient

    def record_draw(position):
        timestamps.append(exchange.get_cpu_seconds())
        return {"reported": summary(position)}

    trace_layout = [np.dtype(float)], [summary(initial_position).shape], ["reported"]
    compiled = from_pyfunc(
        len(initial_position),
        lambda: evaluate_density,
        lambda *_: record_draw,
        *trace_layout,
        make_initial_point_fn=lambda _: initial_position,
    )
    start_seconds = exchange.get_cpu_seconds()
    trace = nutpie.sample(
        compiled, tune=TUNE, draws=draws, chains=1, seed=seed, maxdepth=8, progress_bar=False
    )
    return (
        trace.posterior.reported.values[0],
        timestamps[TUNE - 1] - start_seconds,
        timestamps[-1] - timestamps[TUNE - 1],
    )


def main(_, directory, draws, seed):
    data, rng = trial_data.load_trial(directory), np.random.default_rng(seed)
    model, reported = build_model(data)
    start = {
        name: rng.normal(size=value.shape) if name.startswith("z_") else value
        for name, value in model.initial_point().items()
    }
    values, warm_up, sampling = sample_posterior(model, reported, start, draws, seed)
    exchange.write_results(directory, values, trial_data.list_labels(data.terms), warm_up, sampling)


if __name__ == "__main__":
    main(*exchange.parse_arguments())
