"""Matplotlib configuration for compact SVG with text elements, usable inline or as a file."""

import io
import re
import warnings
import zlib
from collections.abc import Callable
from functools import wraps
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

TEXT_COLOR = "#1c2430"
MUTED_COLOR = "#667080"
GRID_COLOR = "#e3e6ea"
ACCENT_COLOR = "#1763aa"
_WIDTH = 4.6  # Inches. At this width, 10-point text is legible on a phone.

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",  # The default is random, and the same run should give the same file.
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 10,
    "text.parse_math": False,
    "text.color": TEXT_COLOR,
    "axes.edgecolor": MUTED_COLOR,
    "axes.labelcolor": TEXT_COLOR,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.color": GRID_COLOR,
    "xtick.color": MUTED_COLOR,
    "ytick.color": MUTED_COLOR,
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "lines.markeredgewidth": 0,
}


def render_as_svg[**P](draw: Callable[P, Axes]) -> Callable[P, str]:
    """Wrap a function that draws on `create_axes`, so that it returns SVG."""

    @wraps(draw)
    def render_svg(*args: P.args, **kwargs: P.kwargs) -> str:
        buffer = io.StringIO()
        with matplotlib.rc_context(), warnings.catch_warnings():
            # The user's matplotlibrc may enable TeX or a dark style.
            matplotlib.rcdefaults()
            matplotlib.rcParams.update(_STYLE)
            warnings.filterwarnings("ignore", "Glyph .* missing from font")  # The browser renders text.
            figure = draw(*args, **kwargs).figure
            assert isinstance(figure, Figure)
            figure.savefig(
                buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
            )
        svg = buffer.getvalue()
        # Ids must be unique in a page, but each figure numbers its ids from 1.
        svg = re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])
        return re.sub(r'( id="|href="#|url\(#)', rf"\1f{zlib.crc32(svg.encode()):x}", svg)

    return render_svg


def create_axes(x_label: str, y_label: str | None = None, height: float = 3.0, top: float = 0.1) -> Axes:
    """Return labelled axes, with a y axis only if `y_label` is set. Fixed margins avoid a layout pass."""
    left = 0.72 if y_label else 0.2
    right = 0.2
    bottom = 0.5
    box = left / _WIDTH, bottom / height, 1 - (left + right) / _WIDTH, 1 - (bottom + top) / height
    axes = Figure(figsize=(_WIDTH, height)).add_axes(box)
    axes.set_xlabel(x_label)
    axes.xaxis.set_label_coords(0.5, -0.3 / (height - bottom - top))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if y_label:
        axes.set_ylabel(y_label)
        axes.yaxis.set_label_coords(-0.145, 0.5)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.grid(axis="y")
    else:
        axes.yaxis.set_visible(False)
        axes.spines.left.set_visible(False)
    axes.set_title("", y=1)  # Without a fixed position, Matplotlib measures every label.
    return axes
