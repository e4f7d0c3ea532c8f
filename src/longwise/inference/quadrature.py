"""Checks each event's quadrature against a finer rule, at posterior draws.

Replacing the rule reweights the posterior by the exponential of the difference in log likelihood. To first order
that moves any posterior mean by at most the difference's sd, in units of the quantity's own sd.
"""

import numpy as np

from longwise.design import Design
from longwise.errors import LimitError
from longwise.inference.samples import Samples
from longwise.model.events import compute_event_log_likelihood, select_row_effects
from longwise.model.structure import Event
from longwise.spec.schema import MAX_NODE_COUNT, EventSpec

MAX_QUADRATURE_ERROR = 0.005  # a tenth of the Monte Carlo error of 400 effective draws
_DRAW_COUNT, _MAX_INTERVALS = 24, 4000


def refine_quadrature(design: Design, samples: Samples) -> tuple[EventSpec, ...]:
    """Return the model's events, with `nodes` doubled until each error is at most `MAX_QUADRATURE_ERROR`.

    Return an empty tuple if none changes.
    """
    specs = []
    for event, spec in zip(design.events, design.model.event, strict=True):
        node_count = spec.nodes
        while (error := estimate_quadrature_error(design, event, samples, node_count)) > MAX_QUADRATURE_ERROR:
            if node_count == MAX_NODE_COUNT:
                raise LimitError(
                    f"{design.model.origin}: the hazard of '{event.name}' is too irregular to integrate with the "
                    f"limit of {MAX_NODE_COUNT} nodes, whose error is {error:.2g} posterior sds. Use smoother "
                    "functions of time."
                )
            node_count = min(2 * node_count, MAX_NODE_COUNT)
        specs.append(spec.model_copy(update={"nodes": node_count}))
    return () if tuple(specs) == design.model.event else tuple(specs)


def estimate_quadrature_error(design: Design, event: Event, samples: Samples, node_count: int) -> float:
    """Return the posterior sd of the change in log likelihood from `node_count` nodes to twice as many.

    Large data are thinned to `_MAX_INTERVALS` intervals, whose changes are assumed to add up with equal signs.
    """
    stride = -(-len(event.rows) // _MAX_INTERVALS)
    rows, is_censored = event.rows[::stride], event.is_interval_censored[::stride]
    start, stop, count = (array[::stride] for array in (event.start, event.stop, event.count))
    chain_count = samples.settings.chains  # the chains of the first imputation, whose design this is
    stored_count = len(samples.effect_draw_indices) if design.groups else samples.values.shape[1]
    flat_indices = np.unique(np.linspace(0, chain_count * stored_count - 1, _DRAW_COUNT).astype(np.int64))
    chains, stored = np.divmod(flat_indices, stored_count)
    draws = samples.effect_draw_indices[stored] if design.groups else stored
    coefficients = samples.build_values(design, chains, draws).coefficients
    effects = select_row_effects(
        design, rows, {name: samples.effects[name][chains, stored] for name in event.group_names}
    )
    totals = []
    for nodes in node_count, 2 * node_count:
        rebuilt = design.build_event(event.name, rows, start, stop, count, is_censored, nodes)
        totals.append(
            [  # One draw at a time bounds the memory.
                compute_event_log_likelihood(
                    rebuilt, draw, {name: effects[name][index] for name in effects}
                ).sum()
                for index, draw in enumerate(coefficients)
            ]
        )
    return stride * float(np.subtract(totals[1], totals[0]).std())
