"""Small tables, and helpers that build a design in one call, for the tests of longwise.design."""

import numpy as np
import pandas as pd

from longwise.design import build_design, load_tables
from longwise.spec import load_model_spec


def make_design(model, data, units=None, *, read_outcomes=True, reference_design=None, **keys):
    model = load_model_spec(model, **keys)
    return build_design(
        model, load_tables(model, data, units), read_outcomes=read_outcomes, reference_design=reference_design
    )


def make_formula_model(*texts, **keys):
    return {"outcome": [{"formula": text} for text in texts], **keys}


def list_coefficient_terms(design):
    return [coefficient.term for coefficient in design.coefficients]


def make_panel_data(subjects=30, visits=4):
    rng, row_count = np.random.default_rng(1), subjects * visits
    subject_index = np.repeat(np.arange(subjects), visits)
    return pd.DataFrame(
        {
            "id": [f"s{index:02}" for index in subject_index],
            "site": [f"site{index % 3}" for index in subject_index],
            "arm": np.where(subject_index % 2, "drug", "control"),
            "t": np.tile(np.arange(visits), subjects),
            "a": rng.choice(["p", "q", "r"], row_count),
            "b": rng.choice(["u", "v"], row_count),
            "c": rng.choice(["k", "l"], row_count),
            "x": rng.normal(size=row_count),
            "w": rng.uniform(1, 2, row_count),
            "y": rng.normal(size=row_count),
            "z": rng.normal(size=row_count),
        }
    )


def make_survey_data():
    """Return (visits, partners) for three subjects. A's first visit has unlisted partners of both types, and C's
    has one.
    """
    visits = pd.DataFrame(
        [("A", 0, 2, 3, 10), ("A", 1, 1, 0, 2), ("B", 0, 0, 2, 3), ("B", 1, 0, 0, 0), ("C", 0, 1, 1, 4)],
        columns=["id", "visit", "n_pos", "n_neg", "total"],
    ).astype({"n_pos": float, "n_neg": float, "total": float})
    partners = pd.DataFrame(
        [
            ("A", 0, 1, "pos", 1.0, 4.0),
            ("A", 0, 2, "neg", 0.0, 1.0),
            ("A", 1, 1, "pos", 0.0, 2.0),
            ("B", 0, 1, "neg", 1.0, 0.0),
            ("B", 0, 2, "neg", 0.0, 3.0),
            ("C", 0, 1, "pos", 1.0, 0.0),
        ],
        columns=["id", "visit", "partner", "status", "steady", "acts"],
    )
    return visits, partners


def make_survey_model(right="1 + shared(steady) + (1 | id) + (1 | partner)", total="total", **keys):
    units = {
        "within": ["id", "visit"],
        "type": "status",
        "counts": {"pos": "n_pos", "neg": "n_neg"},
        "unlisted": {"steady": 0},
    }
    acts = {
        "formula": f"acts ~ {right}",
        "family": "poisson",
        "per": "partner",
        "by": "status",
        "total": total,
    }
    counts = [{"formula": f"{name} ~ (1 | id)", "family": "poisson"} for name in ("n_pos", "n_neg")]
    return {"units": {"partner": units}, "outcome": [*counts, acts], **keys}


def tabulate_observations(design, outcome="acts"):
    """Return one row for each observation, indexed by subject, visit and unit. Unlisted units are named by type."""
    frames = []
    for response in (response for response in design.responses if response.outcome == outcome):
        records = design.records[response.table]
        frame = records.frame.iloc[response.records].astype(object)
        unit = np.where(records.unlisted[response.records], frame["status"], frame["partner"])
        names = [
            f"{id_}{float(visit):.0f}:{name}"
            for id_, visit, name in zip(frame["id"], frame["visit"], unit, strict=True)
        ]
        remainders = np.append(design.remainders, np.nan)[response.remainder]
        columns = {
            "y": response.y,
            "size": records.size[response.records],
            "remainder": remainders,
            "constraint_index": response.constraint_index,
        }
        frames.append(pd.DataFrame(columns, names))
    return pd.concat(frames).sort_index()
