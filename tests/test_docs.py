"""The manual's code runs, and its models are valid."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import longwise
from longwise.families import FAMILIES
from longwise.spec import Model

DOCS = Path(__file__).parents[1] / "docs"
# A block of TOML is a file if the paragraph before it names one, in backticks.
BLOCK = re.compile(r"(?P<before>(?:^.+\n)*)\n^```(?P<language>\w+)\n(?P<code>(?s:.*?))^```$", re.MULTILINE)
FILE_NAME = re.compile(r"`([\w-]+\.toml)`")


@pytest.mark.filterwarnings("error::longwise.ConvergenceWarning")
@pytest.mark.parametrize("page", sorted(DOCS.glob("tutorial-*.md")), ids=lambda page: page.stem)
def test_tutorial_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    blocks = list(BLOCK.finditer(text))
    for block in blocks:
        if block["language"] == "toml":
            tomllib.loads(block["code"])
            if names := FILE_NAME.findall(block["before"]):
                Path(names[-1]).write_text(block["code"], encoding="utf-8")
    python_blocks = [block for block in blocks if block["language"] == "python"]
    assert len(python_blocks) == text.count("```python") > 0
    namespace = {}
    for block in python_blocks:
        padding = "\n" * text.count("\n", 0, block.start("code"))  # so that a traceback gives the page's line
        exec(compile(padding + block["code"], str(page), "exec"), namespace)


@pytest.mark.filterwarnings("error::longwise.ConvergenceWarning")
def test_readme_example_recovers_treatment_effect(capsys):
    blocks = BLOCK.finditer((DOCS.parent / "README.md").read_text(encoding="utf-8"))
    namespace = {}
    exec(next(block["code"] for block in blocks if block["language"] == "python"), namespace)
    assert "week:arm[drug]" in capsys.readouterr().out
    draws = namespace["fit"].draws("week:arm[drug]").to_numpy()
    assert abs(draws.mean() + 0.5) < 4 * draws.std()


def test_api_reference_lists_every_public_name():
    names = re.findall(r"^::: longwise\.(\w+)$", (DOCS / "api.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert set(names) == set(longwise.__all__)


def list_longwise_snippets():
    """Return the code spans in the last cell of each row of the tables that have a `longwise` column."""
    tables = re.findall(
        r"^\|.*\| longwise \|\n.*\n((?:\|.*\n)+)", (DOCS / "coming-from.md").read_text("utf-8"), re.M
    )
    cells = [re.split(r"(?<!\\)\|", row)[-2] for table in tables for row in table.splitlines()]
    return [re.findall(r"`([^`]+)`", cell.replace(r"\|", "|")) for cell in cells]


def build_model_keys(snippets):
    """Assign each snippet to the last formula's outcome, the top level or `[priors]`, as the page specifies."""
    outcomes, top_level_keys, priors = [], {}, {}
    for snippet in snippets:
        if "~" in snippet:
            outcomes.append({"formula": snippet})
            continue
        ((key, value),) = tomllib.loads(snippet).items()
        if key in Model.model_fields and not (key == "levels" and isinstance(value, list)):
            top_level_keys[key] = value
        elif isinstance(value, dict):
            priors |= {f"{key}.{subkey}": text for subkey, text in value.items()}
        elif key != "residual" and re.fullmatch(r"\w+\(.*\)", str(value)):
            priors[key] = value
        else:
            outcomes[-1][key] = value
    return {"outcome": outcomes or [{"formula": "y ~ t + (1 + t | id)"}], "priors": priors, **top_level_keys}


@pytest.fixture(scope="module")
def example_data():
    rng, row_count = np.random.default_rng(0), 120
    subject_index, times = np.divmod(np.arange(row_count), 5)
    return pd.DataFrame(
        {
            **{
                "id": subject_index,
                "t": times,
                "day": 7 * times + rng.random(row_count),
                "site": subject_index // 4,
            },
            **{
                "rater": rng.integers(5, size=row_count),
                "arm": np.where(subject_index % 2, "drug", "control"),
            },
            **{name: rng.normal(size=row_count) for name in ("y", "y2", "x")},
            **{name: rng.gamma(3, size=row_count) for name in ("cost", "se", "weeks")},
            **{
                "count": rng.poisson(2, row_count),
                "n": 30,
                "event": rng.integers(2, size=row_count),
                "obs": range(row_count),
            },
            **{"end": 5 + subject_index / 4, "status": subject_index % 3, "entry": subject_index % 2 / 2},
            "share": rng.beta(2, 2, row_count),
            "grade": rng.choice(["mild", "moderate", "severe"], row_count),
            "side": rng.choice(["left", "none", "right"], row_count),
        }
    )


@pytest.mark.parametrize("snippets", list_longwise_snippets(), ids="; ".join)
def test_comparison_table_snippets_form_valid_model(snippets, example_data):
    assert snippets
    assert longwise.check(build_model_keys(snippets), example_data).parameter_count > 0


def test_comparison_table_covers_every_family():
    family_names = {
        outcome.get("family", "gaussian")
        for snippets in list_longwise_snippets()
        for outcome in build_model_keys(snippets)["outcome"]
    }
    assert family_names == set(FAMILIES)


def test_method_page_names_existing_functions():
    source = "".join(
        path.read_text(encoding="utf-8") for path in Path(longwise.__file__).parent.rglob("*.py")
    )
    page = (DOCS / "method.md").read_text(encoding="utf-8")
    names = set(re.findall(r"`(_?[a-z]{3,}(?:_[a-z]+)+|(?:[A-Z][a-z]+){2,})`", page))
    assert len(names) > 20
    assert not names - set(re.findall(r"(?:def|class) (\w+)", source))
