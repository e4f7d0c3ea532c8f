"""The roles of a model's columns: subject, time, visit order, baseline, arm and comparison groups."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

_MAX_LISTED_VISITS = 12


@dataclass(frozen=True)
class Roles:
    """Resolved once by `resolve_roles`, and stored with the fit. Every field is JSON-serialisable."""

    subject: tuple[str, ...] = ()  # the main table's id columns
    time: str | None = None
    visit_order: tuple[str, ...] | None = None  # the level names of a text time, earliest first
    is_time_ordered: bool = False  # the time holds numbers or dates, or has a `visit_order`
    baseline: float | str | None = None  # a value of the time: a number, a level name or an ISO date
    arm: str | None = None
    groups: tuple[str, ...] = ()  # other subject-level factors that interact with the time
    # By field name, the reason for a resolved role. For an unresolved role that the model needs, the
    # reason and the line to add to the model file.
    evidence: dict[str, str] = field(default_factory=dict)
    is_diary: bool = (
        False  # the times are closely spaced occasions, as opposed to a baseline and later visits
    )

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """Invert `dataclasses.asdict`, converting the lists of a JSON round trip back to tuples."""
        converted: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
        }
        return cls(**converted)

    def describe(self) -> list[tuple[str, str]]:
        """Return (role, text) for each resolved role, and for each unresolved role that the model needs."""
        rows = []
        for role, value in self._format_values().items():
            if value:
                reason = f" ({self.evidence[role]})" if role in self.evidence else ""
                rows.append((_format_role(role), value + reason))
            elif role in self.evidence:
                rows.append((_format_role(role), "none"))
        return rows

    def list_warnings(self) -> list[str]:
        """Return one message for each unresolved role that the model needs."""
        return [
            f"No {_format_role(role).lower()} was identified: {self.evidence[role]}"
            for role, value in self._format_values().items()
            if not value and role in self.evidence
        ]

    def _format_values(self) -> dict[str, str]:
        visits = self.visit_order or ()
        if len(visits) > _MAX_LISTED_VISITS:
            visits = (*visits[: _MAX_LISTED_VISITS - 2], "...", visits[-1])
        baseline = f"{self.baseline:.15g}" if isinstance(self.baseline, float) else self.baseline
        return {
            "subject": ":".join(self.subject),
            "time": self.time or "",
            "visit_order": ", ".join(visits),
            "baseline": "" if baseline is None else f"{self.time} = {baseline}",
            "arm": self.arm or "",
            "groups": ", ".join(self.groups),
        }


def _format_role(role: str) -> str:
    return role.replace("_", " ").capitalize()
