"""Builds a model's arrays from its specification and tables, with the state that encodes new data.

`build.build_design` is the entry point. `encoding` turns terms into columns, and `roles` identifies the subject,
time and arm. The modules of this package then assemble outcomes, groups, totals and enrolment constraints into
a `Design`, whose priors `priors` resolves.
"""

from longwise.design.build import build_design, load_tables
from longwise.design.design import Design
from longwise.design.roles.roles import Roles
from longwise.design.stored import StoredDesign, extract_stored_design
from longwise.model.structure import MAIN

__all__ = ["MAIN", "Design", "Roles", "StoredDesign", "build_design", "extract_stored_design", "load_tables"]
