"""Step 8: imputes the latent counts, given their rates and that every enrolment constraint is satisfied."""

import math

from longwise.compiled.cache import kernel
from longwise.compiled.random import RandomState, sample_multinomial, sample_uniform
from longwise.inference.gibbs.counts.structs import GibbsCounts


@kernel
def _sum_rates(model: GibbsCounts, start: int, stop: int) -> float:
    total_rate = 0.0
    for i in range(start, stop):
        total_rate += model.rates[model.latent_counts.observations[i]]
    return total_rate


@kernel
def _distribute_events(rng: RandomState, model: GibbsCounts, start: int, stop: int, event_count: int) -> None:
    """Add `event_count` events to the latent counts from `start` to `stop`, in proportion to their rates."""
    if event_count == 0:
        return
    observations = model.latent_counts.observations + start
    size = stop - start
    total_rate = _sum_rates(model, start, stop)
    for i in range(size):
        model.proposed_rates[i] = (
            model.rates[observations[i]] / total_rate if 0 < total_rate < math.inf else 1 / size
        )
        model.sampled_counts[i] = 0
    sample_multinomial(rng, event_count, model.proposed_rates, size, model.sampled_counts)
    for i in range(size):
        model.y[observations[i]] += model.sampled_counts[i]


@kernel
def _compute_cumulative_hazard(model: GibbsCounts, source: int) -> float:
    """Return the negative log probability that `source` has no event that its constraint selects."""
    latent_counts = model.latent_counts
    selected_rate = _sum_rates(model, latent_counts.starts[source], latent_counts.selected_ends[source])
    if latent_counts.totals[source] == 0:
        return selected_rate
    unselected_rate = _sum_rates(model, latent_counts.selected_ends[source], latent_counts.starts[source + 1])
    return latent_counts.totals[source] * math.log1p(selected_rate / unselected_rate)


@kernel
def _impute_unresolved(rng: RandomState, model: GibbsCounts, unresolved_index: int) -> None:
    """Concatenate the sources' hazards, and draw the time of the first selected event, given that one occurs.

    A missing count is imputed only up to that event, through its exposure. The rest of it is integrated out.
    """
    latent_counts, total_hazard = model.latent_counts, 0.0
    first_source = latent_counts.unresolved_starts[unresolved_index]
    stop_source = latent_counts.unresolved_starts[unresolved_index + 1]
    for source in range(first_source, stop_source):
        total_hazard += _compute_cumulative_hazard(model, source)
    waiting_time, is_satisfied = -math.log1p(sample_uniform(rng) * math.expm1(-total_hazard)), False
    for source in range(first_source, stop_source):
        start = latent_counts.starts[source]
        selected_stop = latent_counts.selected_ends[source]
        stop = latent_counts.starts[source + 1]
        total, hazard = latent_counts.totals[source], _compute_cumulative_hazard(model, source)
        has_first_event = not is_satisfied and (waiting_time < hazard or source == stop_source - 1)
        # The proportion of this source that precedes the first selected event.
        preceding_fraction = 0.0 if is_satisfied else waiting_time / hazard if waiting_time < hazard else 1.0
        if total == 0:
            model.exposure[latent_counts.observations[start]] = preceding_fraction
            model.y[latent_counts.observations[start]] = 1.0 if has_first_event else 0.0
        else:
            first_event_count = 1 if has_first_event else 0
            unselected_count = min(int(preceding_fraction * total), total - first_event_count)
            _distribute_events(rng, model, selected_stop, stop, unselected_count)
            _distribute_events(rng, model, start, selected_stop, first_event_count)
            _distribute_events(rng, model, start, stop, total - unselected_count - first_event_count)
        waiting_time, is_satisfied = waiting_time - hazard, is_satisfied or has_first_event


@kernel
def impute_counts(rng: RandomState, model: GibbsCounts) -> None:
    latent_counts = model.latent_counts
    for i in range(latent_counts.starts[latent_counts.count]):
        model.y[latent_counts.observations[i]] = 0.0
    for unresolved_index in range(latent_counts.unresolved_count):
        _impute_unresolved(rng, model, unresolved_index)
    for source in range(latent_counts.unresolved_starts[latent_counts.unresolved_count], latent_counts.count):
        _distribute_events(
            rng,
            model,
            latent_counts.starts[source],
            latent_counts.starts[source + 1],
            latent_counts.totals[source],
        )
