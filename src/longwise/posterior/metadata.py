"""The JSON metadata of a stored fit: its model, its resolved roles, levels and priors, and format migration."""

import json
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from longwise.design import Design, Roles, StoredDesign, extract_stored_design
from longwise.posterior.result import Posterior, PreparedModel, prepare_model
from longwise.priors.rules import PriorRules
from longwise.priors.structure import PriorNote
from longwise.spec import Model
from longwise.tables import Table

FORMAT_VERSION = 3
_CHECKSUM_TOLERANCE = 1e-7  # Relative. Linear algebra libraries round spline bases differently.
_FORMAT_1_PRIOR_RULES = {
    "intercept_sd": 5.0,
    "coefficient_sd": 2.5,
    "effect_df": 3.0,
    "effect_scale": 2.5,
    "log_intercept_sd": None,
    "log_total_coefficient_sd": None,
    "log_total_effect_scale": None,
    "binary_process_df": None,
    "scale_covers_known_sd": False,
    "log_scale_covers_dispersion": False,
}


def build_metadata(posterior: Posterior) -> dict[str, Any]:
    prepared_model, settings = posterior.prepared_model, asdict(posterior.samples.settings)
    stored_design = extract_stored_design(prepared_model.design)
    return {
        "model": prepared_model.model.model_dump_json(exclude_defaults=True),
        "tables": list(prepared_model.tables),
        "groups": list(posterior.samples.effects),
        "settings": {name: value for name, value in settings.items() if name != "threads"},
        "retries": posterior.samples.retry_count,
        "priors": [asdict(note) for note in prepared_model.priors.notes],
        "versions": posterior.versions,
        "roles": asdict(prepared_model.design.roles),
        "levels": stored_design.levels,
        "prior_rules": asdict(prepared_model.priors.rules),
        "checksums": _compute_checksums(prepared_model.design),
    }


def migrate_metadata(metadata: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return `metadata` in the current format. Formats 2 and 3 differ only in their tables' arrays."""
    if format_version < 2:
        # Format 1 has no roles, so the current rules resolve them. Its level order is that of its tables.
        return metadata | {
            "roles": None,
            "levels": None,
            "prior_rules": _FORMAT_1_PRIOR_RULES,
            "checksums": {},
        }
    return metadata


def restore_prepared_model(metadata: dict[str, Any], tables: dict[str, Table]) -> PreparedModel:
    """Rebuild the design and the priors. Raises ValueError if the design differs from the stored one."""
    roles = Roles.from_dict(metadata["roles"]) if metadata["roles"] else None
    prepared_model = prepare_model(
        Model.model_validate(json.loads(metadata["model"])),
        tables,
        StoredDesign(roles, metadata["levels"]),
        PriorRules(**metadata["prior_rules"]),
    )
    checksums = _compute_checksums(prepared_model.design)
    for response_name, expected in metadata["checksums"].items():
        if not np.allclose(checksums[response_name], expected, rtol=_CHECKSUM_TOLERANCE, atol=0):
            raise ValueError(f"its tables do not reproduce the design of '{response_name}'")
    notes = tuple(PriorNote(**note) for note in metadata["priors"])  # Keeps the originally printed wording.
    return replace(prepared_model, priors=replace(prepared_model.priors, notes=notes))


def _compute_checksums(design: Design) -> dict[str, list[float]]:
    """Return each response's sums of absolute values and predictor columns, weighted by row index."""
    checksums = {}
    for response in design.responses:
        arrays = [np.nan_to_num(response.y)[:, None]]
        for predictor in response.predictors:
            arrays += [predictor.offset[:, None], predictor.matrix]
            arrays += [loading.matrix for loading in predictor.loadings.values()]
        row_weights = np.linspace(1, 2, len(response.y))
        checksums[response.name] = np.concatenate([row_weights @ np.abs(array) for array in arrays]).tolist()
    return checksums
