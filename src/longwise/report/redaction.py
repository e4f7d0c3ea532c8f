"""Finds and replaces the ids that occur in a model: in comparisons, in titles and labels, and in any other text."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import count, product
from string import ascii_uppercase
from typing import Any

import pandas as pd

from longwise.design import Design
from longwise.design.encoding.scope import format_level, is_date, is_text
from longwise.design.roles.names import is_subject_name, is_time_name
from longwise.errors import LongwiseError
from longwise.formula.expressions import iterate_columns
from longwise.formula.syntax import COMPARISONS, SyntaxNode, parse_expression
from longwise.model.structure import MAIN, Group
from longwise.posterior.estimands.context import EstimandContext

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_CONSTANT = rf"""(?:'[^']*'|"[^"]*"|(?<![\w.]){_NUMBER}(?!\w))"""
_CONSTANT_LIST = re.compile(rf"{_CONSTANT}(?:\s*,\s*{_CONSTANT})*")
# Matches an optional word and the list of integers after it.
_NUMBERS_IN_PROSE = re.compile(
    r"(?P<prefix>(?P<word>[^\W\d]\w*)(?:\s+(?:not|in|no|numbers?)\b|%in%|\bc\(|[\s\[(#:=!.])+)?"
    r"(?<![\w.])(?P<numbers>\d+(?:(?:\s*(?:[,&/-]|and|or)\s*)+\d+)*)(?![\w%]|\.\d)"
)
_LETTER = re.compile(r"[^\W\d]")
_ORDINAL_WORDS = {"table", "figure", "fig", "model", "appendix"}
_MIN_DISTINCTIVE_DIGITS, _MIN_DISTINCTIVE_LETTERS = 4, 3
MIN_ID_LEVELS = 3  # A binary column named `student` is not an id column.


def list_possible_subject_groups(design: Design) -> list[Group]:
    """If `design` has no subject, return the groups of the main table, any of which may identify participants."""
    groups = (group for group in design.groups.values() if MAIN in group.level and not group.is_process)
    return [] if design.subject else list(groups)


class Redactor:
    """Replaces ids by placeholders. Different ids get different placeholders, so that names stay distinct."""

    def __init__(self, context: EstimandContext) -> None:
        self._context = context
        self._placeholders: dict[str, str] = {}
        self._suffixes = (
            "".join(letters) for length in count(1) for letters in product(ascii_uppercase, repeat=length)
        )
        self._replacements: list[tuple[re.Pattern[str], str]] = []
        self._spans: dict[str, set[tuple[int, int]]] = {}  # The character ranges of ids, by source string.
        self._named_ids: set[str] = set()
        self._count_subjects = cache(self._count_subjects_by_value)
        names = {name for records in context.design.records.values() for name in records.frame}
        self._column_names = names | set(context.model.list_requested_columns())
        self._id_columns = {
            *context.design.roles.subject,
            *(name for rule in context.model.enrolled for name in rule.subject),
            *context.model.units,
            *(name for group in list_possible_subject_groups(context.design) for name in group.columns),
            *(
                name
                for name in self._column_names
                if is_subject_name(name) and len(self._count_subjects(name)) >= MIN_ID_LEVELS
            ),
        }
        self._ids = {
            value
            for name in sorted(self._id_columns & self._column_names - context.model.units.keys())
            for value in self._count_subjects(name).index
        }
        strings = list(dict.fromkeys(_iterate_strings(context.model.model_dump(exclude_defaults=True))))
        for text in strings:
            self._add_expression(text)
        for text in filter(_LETTER.search, self._list_prose()):
            if (redacted := self._redact_numbers(text)) != text:
                self._replacements.append((re.compile(rf"(?<![\w.]){re.escape(text)}(?!\w|\.\d)"), redacted))
        self._replacements.sort(key=lambda rule: -len(rule[0].pattern))
        self._text_ids = self._compile_text_ids(" ".join([*strings, context.table.name]).casefold())

    def redact(self, text: str) -> str:
        for pattern, replacement in self._replacements:
            text = pattern.sub(replacement.replace("\\", r"\\"), text)
        if self._text_ids:
            text = self._text_ids.sub(lambda match: self._get_placeholder(match["id"].casefold()), text)
        return text

    def redact_source(self, source: str) -> str:
        """Redact a formula or a [terms] entry, which may hold only one operand of a comparison with an id."""
        redacted = self.redact(source)
        if source not in self._spans:
            return redacted
        if "{" not in source and redacted != source:  # The placeholders then match those in the term names.
            return redacted
        for start, stop in sorted(self._spans[source], reverse=True):
            source = source[:start] + self._get_placeholder(source[start:stop]) + source[stop:]
        return self.redact(source)

    def _get_placeholder(self, id_text: str) -> str:
        if id_text not in self._placeholders:
            self._placeholders[id_text] = f"(withheld {next(self._suffixes)})"
        return self._placeholders[id_text]

    def _count_subjects_by_value(self, column: str) -> pd.Series:
        """Return the number of subjects with each value of `column`, indexed by the value as text."""
        source_table = self._context.get_source_table(column)
        frame = self._context.design.records[source_table].frame
        values = frame[column].reset_index(drop=True) if column in frame else self._context.get_values(column)
        counts = pd.Series(self._context.get_subject_indices(column)).groupby(values, observed=True).nunique()
        if is_date(values):
            return counts.set_axis([f"{value:%Y-%m-%d}" for value in counts.index])
        return counts.set_axis(list(map(format_level, counts.index)))

    def _add_expression(self, text: str) -> None:
        try:
            tree = parse_expression(text, "", self._context.model.terms)
        except LongwiseError:  # `text` is a title, a path or another string that is not an expression.
            return
        for comparison in filter(self._is_identifying, tree.walk()):
            for constant in _list_constants(comparison):
                token = constant.token
                self._spans.setdefault(token.source, set()).add((token.start, token.stop))
                self._named_ids.add(_format_constant(constant))
            label = comparison.label
            redacted = _CONSTANT_LIST.sub(lambda match: self._get_placeholder(match[0]), label)
            self._replacements.append((_compile_spellings(label), redacted))

    def _is_identifying(self, node: SyntaxNode) -> bool:
        """Whether `node` compares an id column with constants, or tests for a value that only one subject has."""
        if not node.is_infix(*COMPARISONS) or not (constants := _list_constants(node)):
            return False
        if any(descendant is not node and descendant.is_infix(*COMPARISONS) for descendant in node.walk()):
            return False
        names = set(iterate_columns(node))
        if names & self._id_columns:
            return True
        values = list(map(_format_constant, constants))
        counts = (self._count_subjects(name) for name in names & self._column_names)
        is_equality = {"==", "!=", "in", "not in"} >= set(node.operators)
        return is_equality and any(
            (subject_counts[subject_counts.index.isin(values)] == 1).any() for subject_counts in counts
        )

    def _list_prose(self) -> Iterator[str]:
        """Yield the titles and labels that the user wrote in the model."""
        model = self._context.model
        requests = [*model.quantity, *model.covariance, *filter(None, [model.baseline])]
        yield from (request.title for request in requests)
        yield from (label for quantity in model.quantity for label in quantity.of)
        yield from model.labels.values()

    def _redact_numbers(self, text: str) -> str:
        """Redact the numeric ids in `text` that follow a word such as "patient", are long, or occur in a
        comparison.
        """

        def redact_list(match: re.Match[str]) -> str:
            word = (match["word"] or "").casefold()
            follows_id_word = word in map(str.casefold, self._id_columns) or is_subject_name(
                word.removesuffix("s")
            )
            if not follows_id_word and (word in _ORDINAL_WORDS or is_time_name(word)):
                return match[0]

            def redact_number(number: re.Match[str]) -> str:
                is_id = not self._ids.isdisjoint((number[0], number[0].lstrip("0")))
                is_distinctive = follows_id_word or len(number[0]) >= _MIN_DISTINCTIVE_DIGITS
                is_identifying = number[0] in self._named_ids or (is_id and is_distinctive)
                return self._get_placeholder(number[0]) if is_identifying else number[0]

            return (match["prefix"] or "") + re.sub(r"\d+", redact_number, match["numbers"])

        return _NUMBERS_IN_PROSE.sub(redact_list, text)

    def _compile_text_ids(self, model_text: str) -> re.Pattern[str] | None:
        """Compile a pattern for the text ids in `model_text` that are not also column names or shared levels."""
        ambiguous = {name.casefold() for name in self._column_names}
        for name in self._context.design.covariates:
            if is_text(self._context.get_values(name)):
                counts = self._count_subjects(name)
                ambiguous.update(counts.index[counts > 1].str.casefold())
        ids = [
            value
            for value in {value.casefold() for value in self._ids | self._named_ids} - ambiguous
            if value in model_text
            and not re.fullmatch(rf"-?{_NUMBER}", value)
            and (len(value) >= _MIN_DISTINCTIVE_LETTERS or re.search(r"\d", value))
        ]
        if not ids:
            return None
        alternatives = "|".join(map(re.escape, sorted(ids, key=lambda value: (-len(value), value))))
        return re.compile(rf"(?<![^\W_])(?P<id>{alternatives})(?![^\W_])", re.I)


def _iterate_strings(value: Any) -> Iterator[str]:
    """Yield every string in the nested `value`, including mapping keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Iterable):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _iterate_strings(item)


def _list_constants(node: SyntaxNode) -> list[SyntaxNode]:
    return [descendant for descendant in node.walk() if descendant.kind in ("number", "text")]


def _format_constant(constant: SyntaxNode) -> str:
    return format_level(float(constant.value)) if constant.kind == "number" else constant.value


def _compile_spellings(label: str) -> re.Pattern[str]:
    """Compile a pattern for the expression `label` with any spacing, backticks and escaping of quotes."""
    token_patterns = (
        r"""\\?['"]""" if token in "'\"" else re.escape(token) for token in re.findall(r"\w+|\S", label)
    )
    start, end = (r"(?<![\w.])", r"(?!\w|\.\d)")
    return re.compile(
        start * label[0].isalnum() + "`?" + r"[\s`]*".join(token_patterns) + "`?" + end * label[-1].isalnum()
    )
