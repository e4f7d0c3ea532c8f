"""Complete and quasi-complete separation: directions of the coefficients that only the prior bounds.

An arm with no events is the usual case. The likelihood then never decreases as that arm's predictor goes to
minus infinity, so the posterior's tail on that side is the prior's.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.design import Design
from longwise.design.priors.recession_cone import find_recession_cone
from longwise.design.priors.separation_warnings import format_separation_warnings
from longwise.families.monotonicity import PredictorBounds, get_predictor_bounds
from longwise.families.ordinal import OrdinalFamily
from longwise.model.structure import Response
from longwise.priors.structure import Separation

_MAX_MARGIN_RATIO = 1e3


class _Constraints(NamedTuple):
    """The linear constraints that one predictor's observations put on a direction of nondecreasing likelihood."""

    response_index: int
    predictor_index: int
    parameter_indices: IntArray  # the columns, as indices into the vector that `Separation` describes
    inequalities: FloatArray
    equalities: FloatArray
    observation_indices: IntArray  # for each inequality; -1 if it concerns only cutpoints
    is_informative: BoolArray  # for each observation: whether the predictor enters its likelihood


def find_separation(design: Design, is_fixed: BoolArray) -> Separation | None:
    """Return None if the data bound every coefficient and cutpoint on both sides.

    `is_fixed` marks the coefficients that a prior fixes.
    """
    offsets = np.cumsum([len(is_fixed), *(len(response.parameters) for response in design.responses)])
    is_free = np.append(~is_fixed, np.ones(offsets[-1] - len(is_fixed), bool))
    direction, margin = np.zeros((2, offsets[-1]))
    warnings: list[str] = []
    for response_indices in _find_connected_responses(design):
        blocks = [block for index in response_indices for block in _build_constraints(design, index, offsets)]
        columns = np.unique(np.concatenate([block.parameter_indices for block in blocks]))
        columns = columns[is_free[columns]]
        if not len(columns):
            continue
        inequalities = np.vstack([_align_columns(block.inequalities, block, columns) for block in blocks])
        equalities = np.vstack([_align_columns(block.equalities, block, columns) for block in blocks])
        is_strict, direction[columns] = find_recession_cone(inequalities, equalities)
        if not is_strict.any():
            continue
        margins = inequalities[is_strict] @ direction[columns]
        direction[columns] /= max(margins.min(), margins.max() / _MAX_MARGIN_RATIO)
        margin[columns] = inequalities[is_strict].mean(axis=0)
        boundaries = np.cumsum([len(block.inequalities) for block in blocks])[:-1]
        for block, is_block_strict in zip(blocks, np.split(is_strict, boundaries), strict=True):
            if is_block_strict.any():
                warnings += _format_warnings(design, block, is_block_strict, direction)
    if not direction.any():
        return None
    return Separation(direction, margin / (margin @ direction or 1), tuple(dict.fromkeys(warnings)))


def _format_warnings(
    design: Design, block: _Constraints, is_strict: BoolArray, direction: FloatArray
) -> Iterator[str]:
    is_separated = np.isin(np.arange(len(block.is_informative)), block.observation_indices[is_strict])
    is_unbounded = direction[: len(design.coefficients)] != 0
    response = design.responses[block.response_index]
    return format_separation_warnings(
        design, response, block.predictor_index, block.is_informative, is_separated, is_unbounded
    )


def _find_connected_responses(design: Design) -> Iterator[list[int]]:
    """Yield the sets of responses that share coefficients, omitting those that cannot be separated."""
    components: list[tuple[set[int], list[int]]] = []
    for index, response in enumerate(design.responses):
        if np.isnan(response.y).all():
            continue
        coefficients = {
            coefficient_index
            for predictor in response.predictors
            for coefficient_index in predictor.coefficients.tolist()
        }
        members = [index]
        for component in [component for component in components if component[0] & coefficients]:
            components.remove(component)
            coefficients, members = coefficients | component[0], component[1] + members
        components.append((coefficients, members))
    for _, members in components:
        if any(_has_monotone_likelihood(design.responses[index]) for index in members):
            yield sorted(members)


def _has_monotone_likelihood(response: Response) -> bool:
    family = response.family
    return (
        family.support != "continuous"
        or bool(family.point_masses)
        or bool(family.is_censored(response.y, response.data).any())
    )


def _build_constraints(design: Design, response_index: int, offsets: IntArray) -> Iterator[_Constraints]:
    response = design.responses[response_index]
    if isinstance(response.family, OrdinalFamily):
        yield _build_ordinal_constraints(response, response.family, response_index, offsets[response_index])
        return
    for predictor_index, (below, above) in enumerate(_get_bounds(design, response)):
        predictor, one_sided = response.predictors[predictor_index], np.flatnonzero(below != above)
        inequalities = predictor.matrix[one_sided] * np.where(below[one_sided], 1, -1)[:, None]
        equalities = predictor.matrix[below & above]
        yield _Constraints(
            response_index,
            predictor_index,
            predictor.coefficients,
            inequalities,
            equalities,
            one_sided,
            below | above,
        )


def _get_bounds(design: Design, response: Response) -> Sequence[PredictorBounds]:
    """Return each predictor's bounds. A latent count is 0 if its remainder is, and bounded on both sides if that is
    positive.
    """
    remainders = np.append(design.remainders, np.nan)[response.remainder]
    y = np.where(remainders == 0, 0, response.y)
    return [
        PredictorBounds(below | (remainders > 0), above | (remainders > 0))
        for below, above in get_predictor_bounds(response.family, y, response.data)
    ]


def _build_ordinal_constraints(
    response: Response, family: OrdinalFamily, response_index: int, cutpoint_offset: int
) -> _Constraints:
    """A predictor must not approach the cutpoint on either side of its category, and cutpoints stay in order."""
    predictor, cutpoint_count = response.predictors[0], len(response.parameters)
    is_observed = ~np.isnan(response.y)
    observed = np.flatnonzero(is_observed)
    categories = family.get_category_indices(response.y[observed])
    has_lower, has_upper = categories > 0, categories < cutpoint_count
    observations = np.append(observed[has_lower], observed[has_upper])
    cutpoints = np.append(categories[has_lower] - 1, categories[has_upper])
    signs = np.repeat([1, -1], [has_lower.sum(), has_upper.sum()])[:, None]
    identity = np.eye(cutpoint_count)
    inequalities = np.block(
        [
            [signs * predictor.matrix[observations], -signs * identity[cutpoints]],
            [np.zeros((cutpoint_count - 1, len(predictor.coefficients))), np.diff(identity, axis=0)],
        ]
    )
    # A cutpoint beyond every observed category is unbounded whatever the covariates are.
    is_interior = (cutpoints >= categories.min()) & (cutpoints < categories.max())
    return _Constraints(
        response_index,
        0,
        np.append(predictor.coefficients, cutpoint_offset + np.arange(cutpoint_count)),
        inequalities,
        inequalities[:0],
        np.append(np.where(is_interior, observations, -1), np.full(cutpoint_count - 1, -1)),
        is_observed,
    )


def _align_columns(rows: FloatArray, block: _Constraints, columns: IntArray) -> FloatArray:
    """Return `rows` with one column for each of the sorted parameter indices in `columns`."""
    is_used = np.isin(block.parameter_indices, columns)
    aligned = np.zeros((len(rows), len(columns)))
    aligned[:, np.searchsorted(columns, block.parameter_indices[is_used])] = rows[:, is_used]
    return aligned
