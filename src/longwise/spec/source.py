"""The model-file keys that locate a table and control how it is read."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictFloat, StrictInt


def _wrap_scalar(value: Any) -> Any:
    return (value,) if isinstance(value, str | int | float) else value


type Cell = StrictInt | StrictFloat | str
type Position = Annotated[StrictInt, Field(ge=1)]
type Codes = Annotated[tuple[Cell, ...], BeforeValidator(_wrap_scalar)]
type Decimal = Literal[".", ","]
type DateOrder = Literal["dmy", "mdy", "ymd"]
type ColumnType = Literal["number", "text", "exact"]


class FileSource(BaseModel):
    """The path, layout, cell-parsing options and row filter of one file."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    data: str | None = None
    sheet: Position | str | None = None
    header_row: Position | None = None
    last_row: Position | None = None
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    fill_short_rows: bool = False
    decimal: Decimal | None = None
    date_order: DateOrder | None = None
    earliest_year: dict[str, Annotated[StrictInt, Field(ge=1700, le=2100)]] = {}
    missing: Codes = ()
    missing_in: dict[str, Codes] = {}
    columns: dict[str, Position | str] = {}
    recode: dict[str, dict[str, Cell]] = {}
    types: dict[str, ColumnType] = {}
    where: str | None = None


class Join(FileSource):
    """A table with one row for each value of `on`, whose columns are added to another table."""

    on: Annotated[tuple[str, ...], BeforeValidator(_wrap_scalar), Field(min_length=1)]


class TableSource(FileSource):
    """A table of the model: a file, optionally reshaped by `wide` and joined with other tables."""

    wide: dict[str, str] = {}
    join: dict[str, Join] = {}
