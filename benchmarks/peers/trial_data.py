"""The example trial's tables as index arrays. A unit is a listed partner, or a visit's pool of unlisted ones."""

from types import SimpleNamespace

import numpy as np
import pandas as pd

REFERENCES = {"site": "LosAngeles", "risk": "MSM", "education": "LessThanHS", "race": "White"}
ACTS = ["protected", "unprotected"]
OUTCOMES = ["partners_pos", "partners_neg", *(f"{act}[{kind}]" for kind in ("pos", "neg") for act in ACTS)]
_SUMMARY_ORDER = [*OUTCOMES[:2], *(act + kind for act in ACTS for kind in ("", "[pos]", "[neg]"))]


def build_covariates(visits):
    is_treated = visits.arm == "treatment"
    columns = {"Intercept": np.ones(len(visits)), "arm[treatment]": is_treated}
    for visit in range(1, 6):
        columns[f"visit[{visit}]"] = visits.visit == visit
        columns[f"visit[{visit}]:arm[treatment]"] = is_treated & (visits.visit == visit)
    for name, reference in REFERENCES.items():
        for level in sorted(set(visits[name]) - {reference}):
            columns[f"{name}[{level}]"] = visits[name] == level
    return pd.DataFrame(columns).join(visits[["over40", "working", "drugs_ever", "drugs_recent"]])


def load_trial(directory):
    visits = pd.read_csv(directory / "visits.csv").rename_axis("row").reset_index()
    partners = pd.read_csv(directory / "partners.csv").merge(visits[["subject", "visit", "row"]])
    row, is_negative = partners.row.to_numpy(), (partners.serostatus == "neg").to_numpy(int)
    counts, acts = visits[OUTCOMES[:2]].to_numpy(float), partners[ACTS].to_numpy(float)
    unlisted, remainders = counts.astype(int), visits[[f"{act}_total" for act in ACTS]].to_numpy(float).copy()
    np.subtract.at(unlisted, (row, is_negative), 1)
    np.subtract.at(remainders, row, acts)
    pools = np.flatnonzero(unlisted.sum(1))
    unlisted_pool, unlisted_negative = np.divmod(
        np.repeat(np.arange(2 * len(pools)), unlisted[pools].ravel()), 2
    )
    matrix, pool_zeros = build_covariates(visits), np.zeros(len(pools))
    is_risky = (partners.visit == 0) & ((is_negative == 1) | (partners.main == 0))
    return SimpleNamespace(
        terms=list(matrix),
        X=matrix.to_numpy(float),
        subjects=visits.subject.nunique(),
        subject=pd.factorize(visits.subject)[0],
        time=visits.visit.to_numpy(),
        counts=counts.T.copy(),
        listed_row=row,
        listed_negative=is_negative,
        pool_row=pools,
        unlisted_pool=unlisted_pool,
        unlisted_negative=unlisted_negative,
        # For each unit, the listed ones first:
        row=np.r_[row, pools],
        by_type=np.r_[np.eye(2)[is_negative], unlisted[pools]],
        main=np.r_[partners.main, pool_zeros],
        acts=np.r_[acts, remainders[pools]].T.copy(),
        risky=np.r_[is_risky, visits.visit.to_numpy()[pools] == 0],
    )


def list_labels(terms):
    """Return longwise's labels of the quantities that the PyMC model reports."""

    def format_covariance_label(group, *outcome_pair):
        first, second = sorted(outcome_pair, key=_SUMMARY_ORDER.index)
        if first == second:
            return f"sd {group} {first} Intercept"
        return f"correlation {group} {first} Intercept {second} Intercept"

    def list_covariance_labels(group, outcomes):
        return [
            format_covariance_label(group, outcomes[a], outcomes[b])
            for a, b in zip(*np.tril_indices(len(outcomes)), strict=True)
        ]

    return [
        *(f"coefficient {outcome} {term}" for term in terms for outcome in OUTCOMES),
        "coefficient main",
        *(f"autocorrelation ar1 {outcome} Intercept" for outcome in OUTCOMES),
        *list_covariance_labels("ar1", OUTCOMES),
        *list_covariance_labels("partner", ACTS),
    ]
