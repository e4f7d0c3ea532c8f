"""Size limits that are checked before memory is allocated. All are well above the sizes of real studies."""

from numbers import Integral

from longwise.errors import ModelError

MAX_MODEL_FILE_BYTES = 1_000_000
MAX_FORMULA_CHARACTERS = 100_000  # of a formula with its [terms] inserted, a `where` or a prior
MAX_FORMULA_NESTING = 50
MAX_FORMULA_TERMS = 2_600  # after expanding `*`, `/` and `^`; it allows groups beside MAX_COEFFICIENTS
MAX_INTERACTION_ORDER = 8
MAX_BASIS_COLUMNS = 100  # of one spline or polynomial
MAX_OUTCOMES = 100  # each type under `by` counts as one
MAX_COEFFICIENTS = 2_500
MAX_CATEGORIES = 100  # of an ordinal outcome
MAX_GROUP_EFFECTS = 100  # in one group's covariance, over all outcomes
MAX_RESIDUAL_VISITS = 60  # of one series with a residual structure
MAX_IMPLIED_EFFECTS = 40  # in one covariance whose prior is summarised by simulation
MAX_MAGNITUDE = 1e100  # of a cell, an outcome or an offset, so that sums of squares do not overflow
MAX_MATRIX_ENTRIES = 100_000_000  # rows times columns, summed over the outcomes
MAX_UNITS_PER_ROW = 100_000
MAX_LATENT_EFFECTS = 20_000_000
MAX_SIMULATED_UNITS = 5_000_000  # in one table, listed or not
MAX_DERIVED_ROWS = 10_000  # of one derived table
MAX_TABLE_ROWS = 10_000_000
MAX_TABLE_CELLS = 200_000_000
MAX_TABLE_FILE_BYTES = 1_000_000_000
MAX_WORKBOOK_UNPACKED_BYTES = 500_000_000
MAX_WORKBOOK_CELLS = 30_000_000  # from A1 to a sheet's last row and column, empty cells included
MAX_PREDICTED_VALUES = 20_000_000  # raw draws in one frame; a file has no limit
MAX_SCORED_VALUES = 20_000_000  # subjects times draws, in a comparison
MAX_CHAINS = 64
MAX_THREADS = 1_024
MAX_DRAWS = 1_000_000  # for each chain
MAX_RETAINED_VALUES = 250_000_000  # chains times draws times parameters
MAX_REPLICATES = 20_000  # of one design in a study
MAX_STUDY_FITS = 1_000_000
MAX_STUDY_SUBJECTS = 100_000  # in one simulated trial
MAX_STUDY_VISITS = 1_000
MAX_SEED = 2**63 - 1


def validate_integer(name: str, value: object, minimum: int, maximum: int) -> int:
    """Return the option `name` as an int. Raise `ModelError` unless `minimum <= value <= maximum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise ModelError(f"{name} must be a whole number from {minimum} to {maximum:,}, not {value!r}.")
    return int(value)
