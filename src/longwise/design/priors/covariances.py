"""Resolves the priors of a covariance matrix: of a group, of a latent process, or of the residuals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from longwise.arrays import FloatArray
from longwise.design.priors.defaults import find_standardised_priors
from longwise.design.priors.keys import (
    ParameterLabel,
    PriorStatement,
    PriorStatements,
    format_list,
    group_by_statement,
    make_conflict_error,
    select_most_specific,
)
from longwise.errors import ModelError
from longwise.model.processes import PROCESSES
from longwise.priors.distributions import LKJ, Distribution, Fixed, HalfT, InverseGamma, InverseWishart
from longwise.priors.matrices import is_positive_definite
from longwise.priors.structure import BlockPrior, PriorNote, ScalarPrior
from longwise.priors.wishart import ParsedWishart

DEFAULT_CORRELATION_PRIOR = LKJ(1)
SD_POWERS: dict[str, Literal[1, 2, -2]] = {"sd": 1, "variance": 2, "covariance": 2, "precision": -2}


@dataclass(frozen=True, eq=False)
class CovariancePriorTarget:
    """A covariance matrix whose priors are to be resolved."""

    name: str
    kind: str  # a group's kind, or "residual"
    labels: Sequence[ParameterLabel]
    bases: Mapping[tuple[int, ...], FloatArray]  # by block
    default_sds: Sequence[Distribution] = ()  # in the user's units; empty if the sds are standardised
    standardised_sds: Sequence[HalfT] = ()  # the defaults of the standardised effects
    reads_correlation_keys: bool = True  # False if they are meant for another matrix of the same name

    @property
    def is_process(self) -> bool:
        return self.kind in PROCESSES


def resolve_block_priors(
    covariance: CovariancePriorTarget, statements: PriorStatements, notes: list[PriorNote]
) -> list[BlockPrior]:
    resolver = _CovariancePriorResolver(covariance, statements)
    blocks = [resolver.resolve_block(block, basis) for block, basis in covariance.bases.items()]
    notes += resolver.make_notes(blocks)
    return blocks


def resolve_strata_priors(
    covariance: CovariancePriorTarget, statements: PriorStatements, notes: list[PriorNote]
) -> list[BlockPrior]:
    """Resolve each block as a matrix of its own, so that a joint prior applies to each."""
    blocks = []
    for block, basis in covariance.bases.items():
        stratum = replace(
            covariance,
            labels=[covariance.labels[index] for index in block],
            bases={tuple(range(len(block))): basis},
            standardised_sds=[covariance.standardised_sds[index] for index in block],
        )
        blocks.append(replace(resolve_block_priors(stratum, statements, notes)[0], effects=block))
    notes[:] = dict.fromkeys(notes)
    return blocks


class _CovariancePriorResolver:
    def __init__(self, covariance: CovariancePriorTarget, statements: PriorStatements) -> None:
        self.covariance = covariance
        labels = dict(enumerate(covariance.labels))
        parameterizations = [*SD_POWERS, "innovation"] if covariance.is_process else [*SD_POWERS]
        self.scale_statements = select_most_specific(
            statement
            for parameterization in parameterizations
            for statement in statements.find(f"{covariance.name}.{parameterization}", labels)
        )
        remaining = {
            index: labels[index]
            for index in range(len(covariance.standardised_sds))
            if index not in self.scale_statements
        }
        self.stated_standardised_sds = find_standardised_priors(statements, "sd", remaining, HalfT)
        matching_statements = statements.find(
            f"{covariance.name}.correlation", labels if covariance.reads_correlation_keys else {}
        )
        self.correlation_statements = select_most_specific(matching_statements)
        for statement in matching_statements:
            if not any(
                len(block) > 1 and block[0] in statement.indices
                for block in self._find_covered_blocks(statement)
            ):
                raise statement.make_error("the model has no correlations among these effects.")

    def resolve_block(self, block: tuple[int, ...], basis: FloatArray) -> BlockPrior:
        matching_statements = [
            self.scale_statements[index] for index in block if index in self.scale_statements
        ]
        correlation = self.correlation_statements.get(block[0]) if len(block) > 1 else None
        if matrix_statement := next(
            (statement for statement in matching_statements if statement in self._matrix_priors), None
        ):
            for other in [*matching_statements, correlation]:
                if other and other is not matrix_statement:
                    raise make_conflict_error(other, matrix_statement)
            return BlockPrior(
                block,
                basis,
                matrix=_extract_block_prior(self._matrix_priors[matrix_statement], matrix_statement, block),
            )
        correlation_prior = self._resolve_correlation_prior(correlation, block) if len(block) > 1 else None
        if not (matching_statements or correlation or self.covariance.default_sds):
            sds = tuple(ScalarPrior(self._get_standardised_sd(index)) for index in block)
            return BlockPrior(block, basis, None, sds, correlation_prior, is_standardized=True)
        scales = np.linalg.norm(basis, axis=1)
        sds = tuple(self._resolve_sd_prior(index, scale) for index, scale in zip(block, scales, strict=True))
        return BlockPrior(block, np.diag(scales), None, sds, correlation_prior)

    def _get_standardised_sd(self, index: int) -> HalfT:
        matching_statements = self.stated_standardised_sds.get(index)
        return matching_statements[1] if matching_statements else self.covariance.standardised_sds[index]

    def _find_covered_blocks(self, statement: PriorStatement) -> list[tuple[int, ...]]:
        """Return the blocks that the joint prior `statement` covers. Partial coverage of a block is an error."""
        covered_indices = set(statement.indices)
        blocks = [block for block in self.covariance.bases if covered_indices & set(block)]
        if others := [
            self.covariance.labels[index]
            for block in blocks
            for index in block
            if index not in covered_indices
        ]:
            raise statement.make_error(
                f"these effects are correlated with {format_list(others)}, and a joint prior must cover all. "
                f"Use the key '{statement.quantity}'."
            )
        return blocks

    def _parse_block_diagonal(
        self, statement: PriorStatement, argument: str, value: FloatArray
    ) -> FloatArray:
        matrix = statement.resolve_matrix(
            argument, value, [self.covariance.labels[index] for index in statement.indices]
        )
        is_in_block = np.zeros_like(matrix, dtype=bool)
        for block in self._find_covered_blocks(statement):
            indices = _get_matrix_indices(statement, block)
            is_in_block[np.ix_(indices, indices)] = True
        if matrix[~is_in_block].any():
            raise statement.make_error(
                f"'{argument}' must be 0 between effects that the model keeps independent."
            )
        return matrix

    @cached_property
    def _matrix_priors(self) -> dict[PriorStatement, InverseWishart | Fixed]:
        """The statements about an entire matrix, each converted to a prior on the covariance."""
        matrix_priors = {
            statement: self._resolve_matrix_prior(statement)
            for statement in group_by_statement(self.scale_statements)
        }
        return {statement: matrix for statement, matrix in matrix_priors.items() if matrix}

    def _resolve_matrix_prior(self, statement: PriorStatement) -> InverseWishart | Fixed | None:
        prior, parameterization, name = (
            statement.prior,
            _get_parameterization(statement),
            self.covariance.name,
        )
        is_fixed = isinstance(prior, Fixed) and (np.ndim(prior.value) > 0 or parameterization == "innovation")
        if not (is_fixed or isinstance(prior, ParsedWishart) or parameterization == "innovation"):
            return None
        keys = ["innovation"] if self.covariance.is_process else ["covariance", "precision"]
        if parameterization not in keys:
            raise statement.make_error(f"a prior on a whole matrix goes under '{name}.{keys[0]}'.")
        if isinstance(prior, Fixed):
            matrix = self._parse_block_diagonal(statement, "value", prior.value)
            if not is_positive_definite(matrix):
                raise statement.make_error("'value' must be a symmetric, positive definite matrix.")
            return Fixed(np.linalg.inv(matrix) if parameterization == "precision" else matrix)
        if not isinstance(prior, ParsedWishart):
            raise statement.make_error(
                f"it takes inverse_wishart or fixed. An sd's prior goes under '{name}.sd'."
            )
        if prior.is_on_precision != (parameterization == "precision"):
            raise statement.make_error(
                "dwish and wishart describe a precision, and inverse_wishart a covariance. "
                "dwish(R=M, df=n) on a precision is inverse_wishart(df=n, scale=M) on its covariance."
            )
        matrix = self._parse_block_diagonal(statement, prior.argument, prior.matrix)
        try:
            return prior.to_inverse_wishart(matrix)
        except ModelError as error:
            raise statement.make_error(str(error)) from None

    def _resolve_sd_prior(self, index: int, scale: float) -> ScalarPrior:
        if index not in self.scale_statements:
            if self.covariance.default_sds:
                return ScalarPrior(self.covariance.default_sds[index])
            standardised_prior = self._get_standardised_sd(index)
            return ScalarPrior(HalfT(standardised_prior.df, float(f"{standardised_prior.scale * scale:.3g}")))
        statement = self.scale_statements[index]
        distribution, power = (
            statement.resolve_scalar_prior(0, np.inf),
            SD_POWERS[_get_parameterization(statement)],
        )
        if isinstance(distribution, Fixed):
            return ScalarPrior(Fixed(distribution.value ** (1 / power)))
        # As an sd tends to 0 the likelihood may stay positive, and a flat prior on the precision has infinite
        # mass there.
        if not distribution.is_proper and (self.covariance.kind != "residual" or power < 0):
            raise statement.make_error(
                "an improper prior on this variance can make the posterior improper. "
                f'Give a proper one, such as {self.covariance.name}.sd = "half_normal(sd=...)".'
            )
        return ScalarPrior(distribution, power)

    def _resolve_correlation_prior(
        self, statement: PriorStatement | None, block: tuple[int, ...]
    ) -> LKJ | Fixed:
        if statement is None:
            return DEFAULT_CORRELATION_PRIOR
        if isinstance(statement.prior, LKJ):
            return statement.prior
        if not isinstance(statement.prior, Fixed):
            raise statement.make_error(
                "correlations take lkj(eta=...), which is uniform at 1, or fixed(value=...)."
            )
        value = statement.prior.value
        if np.ndim(value):
            indices = _get_matrix_indices(statement, block)
            matrix = self._parse_block_diagonal(statement, "value", value)[np.ix_(indices, indices)]
        else:
            matrix = np.where(np.eye(len(block)), 1.0, value)
        if (np.diag(matrix) != 1).any() or not is_positive_definite(matrix):
            raise statement.make_error("'value' must give a positive definite matrix with 1 on its diagonal.")
        return Fixed(matrix)

    def make_notes(self, blocks: list[BlockPrior]) -> list[PriorNote]:
        name, labels, is_process = self.covariance.name, self.covariance.labels, self.covariance.is_process
        sds = {index: sd for block in blocks for index, sd in zip(block.effects, block.sds, strict=False)}
        stationary = "stationary " if is_process else ""
        if is_process and not PROCESSES[self.covariance.kind].is_diagonal:
            stationary = "innovation "
        notes = []
        for statement, indices in group_by_statement(self.scale_statements).items():
            parameterization, names = (
                _get_parameterization(statement),
                format_list(labels[index] for index in indices),
            )
            if statement in self._matrix_priors:
                notes.append(statement.make_note(f"{parameterization} matrix of {names}"))
            else:
                quantity = "variance" if parameterization == "covariance" else parameterization
                notes.append(
                    statement.make_note(f"{stationary}{quantity} of {names}", sds[indices[0]].distribution)
                )
        standardised_indices = {index for block in blocks if block.is_standardized for index in block.effects}
        defaults: dict[tuple[str, str, bool], list[ParameterLabel]] = {}
        for index in sorted(sds.keys() - self.scale_statements.keys()):
            units = (
                ", in outcome scales, with covariates centred and scaled"
                if index in standardised_indices
                else ""
            )
            defaults.setdefault(
                (str(sds[index].distribution), units, index not in self.stated_standardised_sds), []
            ).append(labels[index])
        for (text, units, is_default), effects in defaults.items():
            notes.append(
                PriorNote(f"{name}.sd", f"{stationary}sd of {format_list(effects)}{units}", text, is_default)
            )
        description = "correlations of the innovations" if is_process else "correlations"
        notes += [
            statement.make_note(description) for statement in group_by_statement(self.correlation_statements)
        ]
        if any(block.correlation and block.effects[0] not in self.correlation_statements for block in blocks):
            notes.append(
                PriorNote(f"{name}.correlation", description, str(DEFAULT_CORRELATION_PRIOR), default=True)
            )
        return notes


def extract_scalar_sd_prior(block: BlockPrior) -> ScalarPrior:
    """Return the prior of a one-effect `block` as a scalar prior. A 1 x 1 inverse Wishart is an inverse gamma."""
    if isinstance(block.matrix, InverseWishart):
        return ScalarPrior(InverseGamma(block.matrix.df / 2, block.matrix.scale.item() / 2), power=2)
    return ScalarPrior(Fixed(block.matrix.value.item() ** 0.5)) if block.matrix else block.sds[0]


def _get_parameterization(statement: PriorStatement) -> str:
    return statement.quantity.rsplit(".", 1)[1]


def _get_matrix_indices(statement: PriorStatement, block: tuple[int, ...]) -> list[int]:
    """Return the indices of the effects of `block` in the matrix of `statement`."""
    return [statement.indices.index(index) for index in block]


def _extract_block_prior(
    matrix_prior: InverseWishart | Fixed, statement: PriorStatement, block: tuple[int, ...]
) -> InverseWishart | Fixed:
    indices = _get_matrix_indices(statement, block)
    return (
        Fixed(matrix_prior.value[np.ix_(indices, indices)])
        if isinstance(matrix_prior, Fixed)
        else matrix_prior.get_marginal(indices)
    )
