"""The exception hierarchy. The CLI prints the message of a `LongwiseError` and exits with status 2."""

from collections.abc import Iterable
from difflib import get_close_matches


class LongwiseError(Exception):
    """An error that the user can correct. The message states its cause and location."""


class ModelError(LongwiseError):
    """An invalid key, formula, prior or option in the model specification."""


class DataError(LongwiseError):
    """An invalid table, or data that have zero probability under the model."""

    row: int | None = None  # the row index, if the error concerns a single cell


class LimitError(LongwiseError):
    """A job that exceeds one of the documented limits."""


class StoreError(LongwiseError):
    """An output directory or stored fit that cannot be written, opened or resumed."""


class ConvergenceWarning(UserWarning):
    """The draws do not pass the convergence diagnostics."""


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return " Did you mean '...'?" with the closest of `valid_names` to `name`, or "" if none is similar."""
    names_by_casefold = {valid_name.casefold(): valid_name for valid_name in valid_names}
    matches = get_close_matches(name.casefold(), names_by_casefold, n=1)
    return f" Did you mean '{names_by_casefold[matches[0]]}'?" if matches else ""
