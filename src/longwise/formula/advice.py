"""Terms of brms, glmmTMB, nlme and mgcv, each with the way to write the same model here."""

from longwise.formula.syntax import SyntaxNode

_SMOOTH_ADVICE = "A smooth takes one variable: s(x), or s(x, by=z) for a curve that changes with z."
_TRUNCATION_ADVICE = "Set truncate_below or truncate_above in the [[outcome]]."
_KNOWN_SD_ADVICE = 'Set known_sd = "column" in the [[outcome]].'
_TERM_ADVICE = {
    "me": "Give the mismeasured variable an [[outcome]] of its own, with known_sd for its errors; its "
    "correlation with this outcome's effects is then corrected for them.",
    "mo": "There are no monotonic effects. Write factor(x) for a coefficient at each level, or s(x) for a smooth.",
    "gr": "Write the group's column alone, as in (1 + time | id). For effects that differ by a factor, write "
    "(0 + arm || id).",
    "mm": "There are no multiple-membership groups. Each row belongs to one level, as in (1 | id).",
    **dict.fromkeys(
        ("ma", "arma"),
        'There are no moving-average terms. Set residual = "toep(time | id)" in the [[outcome]].',
    ),
    "corAR1": 'Set residual = "ar1(time | id)" in the [[outcome]].',
    **dict.fromkeys(("ou", "corCAR1", "corExp"), "Write car1(time | id), with a column of numeric times."),
    "corCompSymm": 'Write (1 | id), or set residual = "cs(visit | id)" in the [[outcome]].',
    "diag": "For uncorrelated effects write (1 + time || id).",
    "rr": "There are no reduced-rank covariances. Write (1 + time | id), or (1 + time || id).",
    "gp": "Write s(x) for a curve that subjects share, or car1(time | id) for a process in each subject.",
    **dict.fromkeys(("te", "ti", "t2"), _SMOOTH_ADVICE),
    "pspline": "Write s(x).",
    "rcs": "Write ns(x, df=4).",
    "cbind": 'For a binomial outcome write successes ~ ..., and set trials = "column" in the [[outcome]].',
    "mvbind": "Give each outcome an [[outcome]] of its own. Effects of the same group are then correlated.",
    "as.factor": "Write factor(x).",
    "logit": "Write qlogis(x).",
    "min": "Write pmin(x, y) for the smaller value in each row.",
    "max": "Write pmax(x, y) for the larger value in each row.",
    "if_else": "Write ifelse(condition, yes, no).",
    "ave": "Write mean(x, by=id).",
}
# By the function after the '|' on the left side of a brms formula.
_ADDITION_ADVICE = {
    "trials": 'Set family = "binomial" and trials = "column" in the [[outcome]].',
    "weights": 'Set weights = "column" in the [[outcome]].',
    "cens": 'Set censored = "column" in the [[outcome]], or censor_below and censor_above for detection limits.',
    "trunc": _TRUNCATION_ADVICE,
    "se": _KNOWN_SD_ADVICE,
    "mi": "Remove it: a row with a missing outcome stays in the model.",
    "rate": "Add offset(log(exposure)) to the right side.",
    "subset": "Leave the outcome empty in the rows that it does not apply to.",
    "thres": "List the categories under levels in the [[outcome]].",
}


def reject_foreign_call(call: SyntaxNode) -> None:
    """Raise `ModelError` with the equivalent here, if `call` is another package's term."""
    if call.value in _TERM_ADVICE:
        raise call.make_error(f"there is no function '{call.value}'. {_TERM_ADVICE[call.value]}")


def reject_addition_terms(left_side: SyntaxNode) -> None:
    """Raise `ModelError` with the equivalent keys, if `left_side` is brms's `y | trials(n) + weights(w)`."""
    if not left_side.is_infix("|"):
        return
    calls = [node for node in left_side.children[1].walk() if node.kind == "call"]
    names = dict.fromkeys(call.value.removeprefix("resp_") for call in calls)
    if advice := [f"For {name}(): {_ADDITION_ADVICE[name]}" for name in names if name in _ADDITION_ADVICE]:
        raise calls[0].make_error(f"the left side takes no terms after '|'. {' '.join(advice)}")
