"""A model with its data and posterior draws, which is the input of all post-processing."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from longwise import limits
from longwise.blas import limit_blas_threads
from longwise.design import Design, StoredDesign, build_design
from longwise.design.covariate_models import add_covariate_models
from longwise.design.priors.resolution import resolve_priors
from longwise.design.stacked import build_matching_design, split_imputations
from longwise.design.stacked_columns import find_imputation_column
from longwise.errors import ModelError
from longwise.inference.samples import Samples, check_convergence
from longwise.model.imputed import make_unsupported_error
from longwise.model.parameters import ParameterValues, list_parameters
from longwise.model.structure import MAIN, Parameter
from longwise.posterior.summary import (
    build_label_frame,
    compute_estimates,
    format_convergence_message,
)
from longwise.priors.rules import DEFAULT_PRIOR_RULES, PriorRules
from longwise.priors.structure import Priors
from longwise.spec import Model
from longwise.tables import Table


@dataclass(frozen=True, eq=False)
class PreparedModel:
    """A model bound to its data and resolved priors, validated and ready to sample."""

    model: Model
    tables: dict[str, Table]
    design: Design
    priors: Priors
    # For stacked multiple imputations: each imputation's prepared model, and the tables before they were split.
    # The fields above are then those of the first imputation.
    imputations: tuple[PreparedModel, ...] = ()
    stacked_tables: dict[str, Table] = field(default_factory=dict)

    @property
    def imputation_count(self) -> int:
        return len(self.imputations) or 1

    def require_complete_data(self, feature: str) -> None:
        """Raise if covariates are imputed, by `mi()` or in stacked imputations, which `feature` does not support."""
        if self.design.imputed_value_count:
            raise make_unsupported_error(feature)
        if self.imputations:
            raise ModelError(
                f"{feature} does not support a fit to stacked multiple imputations. Apply it to one of them, "
                "such as fit.select_imputation(0)."
            )

    @property
    def warnings(self) -> tuple[str, ...]:
        """The warnings on what was skipped, excluded or assumed. They contain counts but no ids."""
        notes = (note for table in self.tables.values() for note in table.notes)
        pooling_note = (
            f"{self.model.imputation}: {self.imputation_count} imputations of {len(self.tables[MAIN]):,} rows are "
            "fitted separately, and their draws are pooled. R-hat and the effective draws are the worst within "
            "any imputation. Checks use the first imputation."
        )
        pooling_notes = [pooling_note] if self.imputations else []
        return tuple(dict.fromkeys((*notes, *pooling_notes, *self.design.warnings, *self.priors.warnings)))


def prepare_model(
    model: Model,
    tables: dict[str, Table],
    stored_design: StoredDesign | None = None,
    prior_rules: PriorRules = DEFAULT_PRIOR_RULES,
) -> PreparedModel:
    """Build the design and resolve the priors. A stored fit passes its original `stored_design` and `prior_rules`."""
    with limit_blas_threads():
        column = (
            _get_stored_imputation_column(model, tables)
            if stored_design
            else find_imputation_column(model, tables[MAIN])
        )
        first_tables, *other_tables = split_imputations(model, tables, column) if column else [tables]
        model = model.model_copy(update={"imputation": column}) if other_tables else model
        model = add_covariate_models(model, first_tables)
        design = build_design(model, first_tables, stored=stored_design)
        first = PreparedModel(
            model, first_tables, design, resolve_priors(design, model.flatten_priors(), prior_rules)
        )
        others = [
            replace(first, tables=other, design=build_matching_design(design, other))
            for other in other_tables
        ]
        return replace(first, imputations=(first, *others), stacked_tables=tables) if others else first


def _get_stored_imputation_column(model: Model, tables: dict[str, Table]) -> str | None:
    return model.imputation if model.imputation and tables[MAIN].has_column(model.imputation) else None


class Posterior:
    def __init__(self, prepared_model: PreparedModel, samples: Samples, versions: dict[str, str]) -> None:
        self.prepared_model, self.samples = prepared_model, samples
        self.versions = versions  # The versions of the software that produced the draws.
        self.model, self.design = prepared_model.model, prepared_model.design

    @cached_property
    def parameters(self) -> list[Parameter]:
        """The parameters in the rows of the summary, which exclude those that a prior fixes."""
        return [
            parameter
            for parameter, is_free in zip(list_parameters(self.design), self.samples.is_free, strict=True)
            if is_free
        ]

    @cached_property
    def _summary(self) -> pd.DataFrame:
        samples = self.samples
        columns = compute_estimates(samples.values[..., samples.is_free]) | samples.diagnostics._asdict()
        return build_label_frame(self.parameters).join(pd.DataFrame(columns))

    @property
    def summary(self) -> pd.DataFrame:
        """The contents of summary.csv."""
        return self._summary.copy()

    @property
    def converged(self) -> bool:
        """Whether every parameter meets the R-hat and ESS thresholds, and no transition diverged."""
        return bool(check_convergence(self.samples.diagnostics).all()) and not self.samples.divergence_count

    @property
    def verdict(self) -> str:
        """The convergence message, with remedies if the fit has not converged."""
        return format_convergence_message(self._summary, self.samples)

    @property
    def notices(self) -> tuple[str, ...]:
        return self.prepared_model.warnings

    @property
    def priors(self) -> pd.DataFrame:
        """The priors that were used, defaults included."""
        return pd.DataFrame(
            list(self.prepared_model.priors.notes), columns=["key", "applies_to", "distribution", "default"]
        )

    def get_parameter_values(self, draw_indices: np.ndarray | slice = slice(None)) -> ParameterValues:
        """Return the global parameters at `draw_indices` as named arrays, with leading axes (chains, draws)."""
        chain_count, draw_count, _ = self.samples.values.shape
        return self.samples.build_values(
            self.design, np.arange(chain_count)[:, None], np.arange(draw_count)[draw_indices]
        )

    def select_imputation(self, index: int) -> Self:
        """Return the fit to one of several stacked imputations. A fit to a single data set returns itself.

        Parameters
        ----------
        index : int
            The imputation's index, starting at 0.
        """
        index = limits.validate_integer("index", index, 0, self.prepared_model.imputation_count - 1)
        if not self.prepared_model.imputations:
            return self
        return type(self)(
            self.prepared_model.imputations[index], self.samples.select_imputation(index), self.versions
        )
