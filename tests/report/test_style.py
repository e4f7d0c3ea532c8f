"""Figures keep the report's style under the caller's rcParams, and leave those unchanged."""

import matplotlib
import numpy as np
import pytest

from longwise.report.canvas import FONT_SIZE, create_panels, use_report_style
from longwise.report.scales import set_row_labels, set_spaced_ticks


@pytest.mark.parametrize("labels", [["a", "b", "c"], ["a", "b", r"$\x$"]])
def test_tick_labels_stay_literal_outside_the_report_style(labels):
    with use_report_style():
        panel_figure = create_panels(["title"])
        axes = panel_figure.axes[0]
        set_spaced_ticks(axes, np.arange(3.0), labels)
        set_row_labels(axes, labels)
    with matplotlib.rc_context({"font.size": 30, "text.parse_math": True}):
        panel_figure.figure.draw_without_rendering()  # Invalid mathtext would raise an error.
        for texts in axes.get_xticklabels(), axes.get_yticklabels():
            assert [text.get_text() for text in texts] == labels
            assert {text.get_fontsize() for text in texts} == {FONT_SIZE}


def test_nested_report_style_restores_the_callers_rc_params():
    with matplotlib.rc_context({"font.size": 30}):
        with use_report_style():
            with use_report_style():
                pass
            assert matplotlib.rcParams["font.size"] == FONT_SIZE
        assert matplotlib.rcParams["font.size"] == 30
