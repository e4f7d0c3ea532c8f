"""Draws all ticks of an axis with one line and one text, since matplotlib builds five artists for each tick."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axis import Axis
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure

_VIEW_TOLERANCE = 1e-10  # Relative to the view interval, as in matplotlib.


class _AxisArtist(Artist):
    """Draws the label of `axis`, and its major ticks in the style of the first."""

    def __init__(self, axis: Axis) -> None:
        super().__init__()
        self.set_zorder(axis.get_zorder())
        self._axis = axis
        locations = np.asarray(axis.get_majorticklocs(), float)
        labels = axis.get_major_formatter().format_ticks(locations.tolist())
        scale = axis.get_transform().transform
        lower, upper = np.sort(scale(axis.get_view_interval()))
        tolerance, scaled = _VIEW_TOLERANCE * (upper - lower), scale(locations)
        indices = np.flatnonzero((lower - tolerance <= scaled) & (scaled <= upper + tolerance))
        self._locations, self._labels = locations[indices], [labels[index] for index in indices]

    def draw(self, renderer: RendererBase) -> None:
        tick = self._axis.get_major_ticks(1)[0]
        is_horizontal = self._axis is self._axis.axes.xaxis
        for location, label in zip(self._locations, self._labels, strict=True):
            (tick.label1.set_x if is_horizontal else tick.label1.set_y)(location)
            tick.label1.set_text(label)
            tick.label1.draw(renderer)
        original_data, zeros = tick.tick1line.get_data(), np.zeros_like(self._locations)
        tick.tick1line.set_data((self._locations, zeros) if is_horizontal else (zeros, self._locations))
        tick.tick1line.draw(renderer)
        tick.tick1line.set_data(*original_data)
        self._axis.label.draw(renderer)


@contextmanager
def use_shared_ticks(figure: Figure) -> Iterator[None]:
    """Within the context, draw the axes of `figure` faster. `figure` must come from `create_panels`.

    An axis with minor ticks or an offset text is left to matplotlib.
    """
    with ExitStack() as stack:
        for axes in figure.axes:
            for axis in (axes.xaxis, axes.yaxis) if axes.axison else ():
                artist = _AxisArtist(axis)  # It formats the ticks, which sets the formatter's offset.
                if len(axis.get_minor_locator()()) or axis.get_major_formatter().get_offset():
                    continue
                axis.set_visible(False)
                stack.callback(axis.set_visible, True)
                stack.callback(axes.add_artist(artist).remove)
        yield
