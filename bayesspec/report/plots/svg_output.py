"""SVG with selectable text and reproducible ids. matplotlib offers both only through the global `rcParams`."""

import hashlib
import io
import math
import re
from typing import Any

from matplotlib.backend_bases import GraphicsContextBase
from matplotlib.backends.backend_svg import FigureCanvasSVG, RendererSVG
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.text import Text

_POINTS_PER_INCH = 72
_WIDE_CHARACTER = "\N{EM DASH}"  # One em wide, like the CJK characters and emoji that the bundled font lacks.
_ID_PREFIX_LENGTH = 10  # Hexadecimal digits; as many as matplotlib's own ids have.
# For each horizontal alignment: the SVG anchor, and its position as a fraction of the text's width.
_TEXT_ANCHORS = {"left": ("start", 0.0), "center": ("middle", 0.5), "right": ("end", 1.0)}


class _TextRenderer(RendererSVG):
    """Writes text as `<text>` elements, for the browser to typeset."""

    def get_text_width_height_descent(self, s: str, prop: FontProperties, ismath: Any) -> tuple[float, float, float]:
        """Measure `s` in the font `prop`, as math if `ismath`, with no warning for a glyph that the font lacks.

        The browser has other fonts for such a glyph.
        """
        font = get_font(findfont(prop))
        measurable = "".join(character if font.get_char_index(ord(character)) else _WIDE_CHARACTER for character in s)
        return super().get_text_width_height_descent(measurable, prop, ismath)

    def draw_text(
        self,
        gc: GraphicsContextBase,
        x: float,
        y: float,
        s: str,
        prop: FontProperties,
        angle: float,
        ismath: Any = False,
        mtext: Text | None = None,
    ) -> None:
        """Write `s`, whose baseline starts at `x`, `y`, anchored so that it stays aligned in a substitute font.

        `gc` gives the color, `prop` the font, `angle` the rotation in degrees and `mtext` the alignment. `ismath`
        affects only the measured width.
        """
        anchor, width_fraction = _TEXT_ANCHORS[mtext.get_horizontalalignment() if mtext else "left"]
        shift = width_fraction * self.get_text_width_height_descent(s, prop, ismath)[0]
        x += shift * math.cos(math.radians(angle))
        y -= shift * math.sin(math.radians(angle))
        font_style = f"font-size: {prop.get_size_in_points():g}px; font-family: '{prop.get_family()[0]}'"
        attributes = {
            "style": f"{font_style}; text-anchor: {anchor}; fill: {to_hex(gc.get_rgb())}",
            "transform": f"translate({x:.3f} {y:.3f}) rotate({-angle:g})",
        }
        self.writer.element("text", s, attrib=attributes)


class _TextCanvas(FigureCanvasSVG):
    """Gives the layout engine the renderer that also draws the figure."""

    def __init__(self, figure: Figure, output: io.StringIO) -> None:
        """Attach to `figure` an SVG renderer that writes to `output`, without metadata."""
        super().__init__(figure)
        width, height = figure.get_size_inches() * _POINTS_PER_INCH
        metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        self._text_renderer = _TextRenderer(width, height, output, metadata=metadata)

    def get_renderer(self) -> _TextRenderer:
        """Return the canvas's only renderer."""
        return self._text_renderer


def render_svg(figure: Figure, name: str) -> str:
    """Render `figure` as an `<svg>` element whose ids derive from `name`, which is unique in the page."""
    output = io.StringIO()
    figure.set_dpi(_POINTS_PER_INCH)
    renderer = _TextCanvas(figure, output).get_renderer()
    figure.draw(renderer)
    renderer.finalize()
    document = output.getvalue()
    # Its style sheet would reach the whole page, and its groups' ids would repeat in the next plot.
    element = re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"', "", document[document.index("<svg") :], flags=re.DOTALL)
    return _renumber_ids(element, name)


def _renumber_ids(element: str, name: str) -> str:
    """Replace the random ids in the tags of `element` with a digest of `name` and a sequence number."""
    prefix = hashlib.sha256(ascii(name).encode()).hexdigest()[:_ID_PREFIX_LENGTH]
    indices: dict[str, int] = {}

    def replace_id(match: re.Match[str]) -> str:
        """Return the attribute in `match` with its new id."""
        return f"{match[1]}p{prefix}-{indices.setdefault(match[2], len(indices))}"

    return re.sub(r"<[^>]*>", lambda tag: re.sub(r'( id="|href="#|url\(#)(\w+)', replace_id, tag[0]), element)
