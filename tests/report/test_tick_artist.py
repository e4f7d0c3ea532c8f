"""Shared ticks are drawn exactly as matplotlib draws its own."""

import numpy as np

from longwise.report.canvas import create_panels, export_figure, use_report_style
from longwise.report.scales import set_ratio_scale, set_row_labels, set_spaced_ticks
from longwise.report.tick_artist import use_shared_ticks


def test_shared_ticks_give_the_same_image():
    with use_report_style():
        panel_figure = create_panels(["linear", "ratio", "offset", "log"], x_labels="x", y_labels="y")
        linear, ratio, offset, log = panel_figure.axes
        linear.plot([0, 1, 5], [-2.2, 0, 3.1])
        set_spaced_ticks(linear, np.array([0.0, 1, 5]), ["first", "second", "last"])
        set_ratio_scale(ratio, ratio.xaxis, np.array([0.3, 7]))
        set_row_labels(ratio, ["one line", "two\nlines"])
        offset.plot([0, 1], [1e9, 1e9 + 1])
        log.semilogx([1, 500], [0, 1])
        with use_shared_ticks(panel_figure.figure):
            image = export_figure(panel_figure.figure, "png", 72)
            is_shared = [
                [not axis.get_visible() for axis in (axes.xaxis, axes.yaxis)] for axes in panel_figure.axes
            ]
    assert is_shared == [[True, True], [True, True], [True, False], [False, True]]
    assert image == export_figure(panel_figure.figure, "png", 72)
    assert all(axes.xaxis.get_visible() and not axes.artists for axes in panel_figure.axes)
