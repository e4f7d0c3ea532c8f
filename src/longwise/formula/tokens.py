"""The tokenizer. Each token stores its source span, so that an error message can underline it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from longwise import limits
from longwise.errors import LimitError, ModelError, format_suggestion

_TOKEN_PATTERN = re.compile(
    r"""(?P<space>\s+)
      | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)
      | (?P<name>(?:[^\W\d]|\.(?=[^\W\d]))[\w.]*)
      | `(?P<quoted>[^`]+)`
      | (?P<text>'[^']*'|"[^"]*")
      | \{(?P<insert>[^{}]*)\}
      | (?P<symbol>%in%|%%|\|\||&&|\*\*|[=!<>]=|[-+*/:^~|&!<>=(),\[\]])
    """,
    re.VERBOSE,
)
_SYMBOL_ALIASES = {"%in%": "in", "&": "and", "&&": "and", "!": "not", "**": "^"}
_WORD_OPERATORS = {"and", "or", "not", "in"}
_BOOLEAN_LITERALS = {"TRUE": "1", "True": "1", "true": "1", "FALSE": "0", "False": "0", "false": "0"}
_CONTEXT_LENGTH = 50  # characters of source text on each side of an invalid token


@dataclass(frozen=True)
class Token:
    kind: str  # number, name, text, boolean, symbol or end
    value: str
    source: str
    location: str  # the location of `source`, such as "model.toml: outcome 2: formula"
    start: int
    stop: int

    @property
    def source_text(self) -> str:
        return self.value if self.kind == "name" else self.source[self.start : self.stop]

    @property
    def is_quoted(self) -> bool:
        return self.source.startswith("`", self.start)

    @property
    def follows_space(self) -> bool:
        return self.source[self.start - 1 : self.start].isspace()

    def make_error(self, reason: str) -> ModelError:
        """Return an error that shows the source with this token underlined."""
        excerpt_start, underline_stop = (
            max(self.start - _CONTEXT_LENGTH, 0),
            min(self.stop, self.start + _CONTEXT_LENGTH),
        )
        prefix = "..." * (excerpt_start > 0) + self.source[excerpt_start : self.start]
        suffix = self.source[self.start : underline_stop + _CONTEXT_LENGTH] + "..." * (
            underline_stop + _CONTEXT_LENGTH < len(self.source)
        )
        line = re.sub(r"\s", " ", prefix + suffix)
        marker = " " * len(prefix) + "^" * max(underline_stop - self.start, 1)
        return ModelError(f"{self.location}: {reason}\n    {line}\n    {marker}")


def tokenize(source: str, location: str, named_terms: Mapping[str, str]) -> list[Token]:
    """Return the tokens and an end marker. Each `{name}` expands to `named_terms[name]` in parentheses."""
    remaining_characters = limits.MAX_FORMULA_CHARACTERS

    def expand_tokens(text: str, text_location: str, enclosing_names: tuple[str, ...]) -> Iterator[Token]:
        nonlocal remaining_characters
        remaining_characters -= len(text)
        if remaining_characters < 0:
            raise LimitError(
                f"{location}: it is longer than the limit of {limits.MAX_FORMULA_CHARACTERS:,} characters."
            )
        for token in _scan_tokens(text, text_location):
            if token.kind != "insert":
                yield token
                continue
            name = _validate_term_name(token, named_terms, enclosing_names)
            yield replace(token, kind="symbol", value="(")
            yield from expand_tokens(
                named_terms[name], f"{location}, in terms.{name}", (*enclosing_names, name)
            )
            yield replace(token, kind="symbol", value=")")

    return [
        *expand_tokens(source, location, ()),
        Token("end", "", source, location, len(source), len(source)),
    ]


def _validate_term_name(
    token: Token, named_terms: Mapping[str, str], enclosing_names: tuple[str, ...]
) -> str:
    name = token.value.strip()
    if name not in named_terms:
        raise token.make_error(f"[terms] has no entry '{name}'.{format_suggestion(name, named_terms)}")
    if name in enclosing_names:
        raise token.make_error(f"the entry '{name}' of [terms] inserts itself.")
    if len(enclosing_names) >= limits.MAX_FORMULA_NESTING:
        raise LimitError(
            f"{token.location}: [terms] are nested past the limit of {limits.MAX_FORMULA_NESTING}."
        )
    return name


def _scan_tokens(source: str, location: str) -> Iterator[Token]:
    offset = 0
    while offset < len(source):
        token_match = _TOKEN_PATTERN.match(source, offset)
        if token_match is None or token_match.lastgroup is None:
            raise _make_invalid_character_error(
                Token("symbol", source[offset], source, location, offset, offset + 1)
            )
        if token_match.lastgroup != "space":
            kind, value = _normalize_token(token_match.lastgroup, token_match[token_match.lastgroup])
            yield Token(kind, value, source, location, offset, token_match.end())
        offset = token_match.end()


def _normalize_token(kind: str, value: str) -> tuple[str, str]:
    if kind == "symbol" or (kind == "name" and value in _WORD_OPERATORS):
        return "symbol", _SYMBOL_ALIASES.get(value, value)
    if kind == "name" and value in _BOOLEAN_LITERALS:
        return "boolean", _BOOLEAN_LITERALS[value]
    if kind == "quoted":
        return "name", value
    return kind, value[1:-1] if kind == "text" else value


def _make_invalid_character_error(token: Token) -> ModelError:
    if token.value in "`'\"{":
        return token.make_error(f"this {token.value} is never closed, or its contents are empty.")
    return token.make_error(
        f"{token.value!r} has no meaning here. If it is part of a name, put the name in backticks."
    )
