"""Column names that are evidence of a role. A pattern must match the entire name, so `sleep_time` is not a time."""

import re

_TIME_UNIT = r"(?:second|minute|hour|day|week|month|year|min|hr|wk|mo|yr)s?"
_OCCASION = (
    rf"(?:{_TIME_UNIT}|(?:time|time ?point|a?visit|wave|occasion|period|session|beep|date|assessment)s?"
    r"|t|occ|ady|atpt|redcap event(?: name)?|cycle|phase|quarter|semester|round)"
)
_CENTRED_SUFFIXES = ("c", "z", "centered", "centred")
_INDEX_SUFFIX = r"(?: ?(?:id|no|nr|num|number|n|index|code|name|label))?"
_TIME = re.compile(
    rf"(?:(?:study|trial|analysis|nominal|scheduled|planned|elapsed|obs|follow ?up|fu|visit|assessment) ?)?"
    rf"{_OCCASION}(?: (?:in )?{_TIME_UNIT})?{_INDEX_SUFFIX}(?: (?:f|factor|{'|'.join(_CENTRED_SUFFIXES)}))?"
    rf"|(?:time|{_TIME_UNIT}) (?:since|from|after|post) .+"
)
_SUBJECT = re.compile(
    r"(?:u?subj(?:ect)?|patient|pat|pt|participant|person|individual|respondent|child|student|pupil|animal)s?"
    rf"{_INDEX_SUFFIX}|(?:p|study ?|record ?)?id(?: (?:subject|patient|participant|person))?"
)
_TREATMENT = r"(?:arm|treatment|treated|treat|trt|tx|rx|intervention|therapy|drug|allocation)s?"
_ARM_PREFIX = (
    r"(?:study|trial|planned|actual|act|assigned|allocated|randomi[sz]ed|rand|experimental|redcap) ?"
)
_ARM = re.compile(
    rf"(?:{_ARM_PREFIX})?{_TREATMENT}(?: ?(?:arm|group|grp|condition|assignment|allocation))?"
    rf"(?: ?\d\d)?(?: ?(?:[pa] ?n?|cd|f))?{_INDEX_SUFFIX}|{_ARM_PREFIX}(?:group|condition)"
)
_GENERIC_ARM = re.compile(r"group|grp|condition")
_PROMPT = re.compile(
    rf"(?:.+ )?(?:beep|prompt|ping|signal|notification|slot|ema|esm)s?{_INDEX_SUFFIX}(?: .+)?"
)
_DAY = re.compile(rf"(?:.+ )?(?:(?:study|trial|obs)?days?|ady|dy|nights?){_INDEX_SUFFIX}(?: .+)?")
_VISIT = re.compile(
    r".*(?:week|month|year|visit|wave|quarter|semester).*"
    r"|(?:.+ )?(?:wk|mo|yr|age|cycle|session|period)s?(?: .+)?"
)


def split_words(name: str) -> list[str]:
    """Return the lower-case words and numbers of a name such as `visit_no`, `VisitNo` or `TRT01P`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def _match_name(pattern: re.Pattern[str], name: str) -> bool:
    return pattern.fullmatch(" ".join(split_words(name))) is not None


def is_subject_name(name: str) -> bool:
    return _match_name(_SUBJECT, name)


def is_time_name(name: str) -> bool:
    return _match_name(_TIME, name)


def is_prompt_name(name: str) -> bool:
    """Whether a time such as `beep` numbers a diary's prompts."""
    return _match_name(_PROMPT, name)


def is_day_name(name: str) -> bool:
    return _match_name(_DAY, name)


def is_visit_name(name: str) -> bool:
    """Whether a time such as `visit` or `month` counts visits, or units longer than a day."""
    return _match_name(_VISIT, name)


def is_centred_name(name: str) -> bool:
    """Whether a name such as `day_c` marks a column whose 0 is its mean."""
    return any(word in _CENTRED_SUFFIXES for word in split_words(name)[1:][-1:])


def has_time_word(name: str) -> bool:
    return any(len(word) > 1 and is_time_name(word) for word in split_words(name))


def score_arm_name(name: str) -> int:
    """Return 2 for a name such as `treatment`, 1 for a generic one such as `group`, and otherwise 0."""
    return 2 if _match_name(_ARM, name) else int(_match_name(_GENERIC_ARM, name))
