"""A model's graph as SVG, in layers from the priors down to the data."""

from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from markupsafe import Markup

from bayesspec.report.html.mathml import get_display_symbol
from bayesspec.report.sheet import truncate_middle
from bayesspec.report.terminal import compute_display_width
from bayesspec.results import ModelSummary

MAX_DIAGRAM_NODES = 40  # A larger graph is unreadable at the width of a page.
# The layout, in pixels; chosen by eye for a font size of 14.
_NODE_HEIGHT_PIXELS = 32
_LAYER_SPACING_PIXELS = 66
_NODE_GAP_PIXELS = 14
_LABEL_CHARACTER_PIXELS = 8
_SUBSCRIPT_CHARACTER_PIXELS = 6
_LABEL_PADDING_PIXELS = 20
_MIN_NODE_WIDTH_PIXELS = 38
_DUMMY_NODE_WIDTH_PIXELS = 2
_TOP_MARGIN_PIXELS = 4
_BOTTOM_MARGIN_PIXELS = 8
_CORNER_CLEARANCE_PIXELS = 14  # Keeps an arrowhead off the rounded corners.
_ARROWHEAD_LENGTH_PIXELS = 7
_STACK_OFFSET_PIXELS = 3
_BASELINE_OFFSET_PIXELS = 4.5
_MIN_DISPLAY_SCALE = 0.6  # On a narrower page the diagram scrolls, so that its text stays legible.
_MAX_LABEL_LENGTH = 20
_ORDERING_SWEEP_COUNT = 2  # Empirical; the graphs are small.


class _NodeStyle(NamedTuple):
    """How the nodes of one role are drawn, and their entry in the caption."""

    caption: str
    corner_radius: int
    svg_attributes: str


_NODE_STYLES_BY_ROLE = {
    "prior": _NodeStyle("round: unknown", 16, 'fill="#fff" stroke="#1f66ad" stroke-width="1.5"'),
    "likelihood": _NodeStyle("shaded: observed", 16, 'fill="#cfe0f2" stroke="#1f66ad" stroke-width="1.5"'),
    "define": _NodeStyle("dashed: defined", 4, 'fill="#fff" stroke="#737d8a" stroke-dasharray="4 3"'),
    "given": _NodeStyle("grey: given", 4, 'fill="#eef1f5"'),
}


@dataclass(eq=False)
class _DiagramNode:
    """A name in the model or, if `role` is empty, an invisible dummy node that routes an edge through a layer."""

    role: str = ""
    label: str = ""
    subscript: str = ""
    layer_index: int = 0
    x: float = 0
    parents: list[_DiagramNode] = field(default_factory=list)

    @property
    def width(self) -> float:
        """The width in pixels, estimated from the lengths of the label and the subscript."""
        if not self.role:
            return _DUMMY_NODE_WIDTH_PIXELS
        label_width = _LABEL_CHARACTER_PIXELS * compute_display_width(self.label)
        subscript_width = _SUBSCRIPT_CHARACTER_PIXELS * compute_display_width(self.subscript)
        return max(label_width + subscript_width + _LABEL_PADDING_PIXELS, _MIN_NODE_WIDTH_PIXELS)

    @property
    def y(self) -> float:
        """The vertical position of the center, in pixels from the top."""
        return self.layer_index * _LAYER_SPACING_PIXELS + _NODE_HEIGHT_PIXELS / 2 + _TOP_MARGIN_PIXELS


def render_model_diagram(model: ModelSummary) -> Markup:
    """Return the graph of `model` as a `<figure>` with an SVG, or empty markup if it has no edges or too many nodes."""
    nodes = _build_nodes(model)
    if len(nodes) > MAX_DIAGRAM_NODES or not any(node.parents for node in nodes):
        return Markup()
    layers = _assign_layers(nodes)
    width = _assign_x_positions(layers)
    margins = _TOP_MARGIN_PIXELS + _BOTTOM_MARGIN_PIXELS
    height = (len(layers) - 1) * _LAYER_SPACING_PIXELS + _NODE_HEIGHT_PIXELS + margins
    edges = [_render_edge(parent, node) for layer in layers for node in layer for parent in node.parents]
    shapes = Markup().join([*edges, *map(_render_node, nodes)])
    roles = {node.role for node in nodes}
    caption = " · ".join(
        style.caption.replace(" ", "\u00a0") for role, style in _NODE_STYLES_BY_ROLE.items() if role in roles
    )
    return Markup(
        '<figure class="graph"><svg role="img" aria-label="The graph of the model" viewBox="0 0 {width:.0f} {height}" '
        'width="{width:.0f}" style="min-width: {min_width:.0f}px" font-size="14" text-anchor="middle">{shapes}</svg>'
        "<figcaption>{caption}</figcaption></figure>"
    ).format(width=width, height=height, min_width=width * _MIN_DISPLAY_SCALE, shapes=shapes, caption=caption)


def _build_nodes(model: ModelSummary) -> list[_DiagramNode]:
    """Return a node for each name in `model`, parents before children. A variable's index is its subscript."""
    roles = model.get_roles_by_name()
    parents_by_name = model.get_parents_by_name()
    declarations = {
        statement.name: statement.text.partition("~")[0] for statement in model.statements if statement.role == "prior"
    }
    observed_names = {name for name, role in roles.items() if role == "likelihood"}
    nodes: dict[str, _DiagramNode] = {}
    for name in _sort_topologically(parents_by_name, observed_names):
        index_text = declarations.get(name, "").partition("[")[2].partition("]")[0]
        nodes[name] = _DiagramNode(
            roles[name],
            truncate_middle(get_display_symbol(name), _MAX_LABEL_LENGTH),
            truncate_middle(get_display_symbol(index_text), _MAX_LABEL_LENGTH),
            parents=[nodes[parent] for parent in parents_by_name.get(name, ())],
        )
    return list(nodes.values())


def _sort_topologically(parents_by_name: dict[str, list[str]], observed_names: set[str]) -> list[str]:
    """Return the names with parents first, and remove an edge of each cycle from `parents_by_name`.

    A prior that is scaled by the data it explains forms a cycle. An edge out of `observed_names` is removed first.
    """
    while True:
        try:
            return list(TopologicalSorter(parents_by_name).static_order())
        except CycleError as error:
            parent, child = max(pairwise(error.args[1]), key=lambda edge: edge[0] in observed_names)
            parents_by_name[child].remove(parent)


def _assign_layers(nodes: list[_DiagramNode]) -> list[list[_DiagramNode]]:
    """Put each of the topologically sorted `nodes` as low as its children allow, and return the layers from the top.

    An edge gets a dummy node in each layer that it crosses.
    """
    for node in nodes:
        node.layer_index = max((parent.layer_index + 1 for parent in node.parents), default=0)
    for node in reversed(nodes):
        children = (child for child in nodes if node in child.parents)
        node.layer_index = min((child.layer_index - 1 for child in children), default=node.layer_index)
    layer_count = max(node.layer_index for node in nodes) + 1
    layers: list[list[_DiagramNode]] = [[] for _ in range(layer_count)]
    for node in nodes:
        layers[node.layer_index].append(node)
        for parent_index, parent in enumerate(node.parents):
            for layer_index in range(parent.layer_index + 1, node.layer_index):
                dummy_node = _DiagramNode(layer_index=layer_index, parents=[node.parents[parent_index]])
                node.parents[parent_index] = dummy_node
                layers[layer_index].append(dummy_node)
    return layers


def _assign_x_positions(layers: list[list[_DiagramNode]]) -> float:
    """Set `x` for the nodes in `layers`, with each layer centered, and return the width of the diagram in pixels.

    Each layer is sorted by the mean `x` of its nodes' neighbors (the barycenter heuristic), so that few edges cross.
    """
    layer_widths = [sum(node.width + _NODE_GAP_PIXELS for node in layer) for layer in layers]
    diagram_width = max(layer_widths)

    def position_layer(layer: list[_DiagramNode]) -> None:
        left = (diagram_width - layer_widths[layer[0].layer_index]) / 2
        for node in layer:
            node.x = left + (node.width + _NODE_GAP_PIXELS) / 2
            left += node.width + _NODE_GAP_PIXELS

    for layer in layers:
        position_layer(layer)
    for _ in range(_ORDERING_SWEEP_COUNT):
        for layer in layers[1:]:
            layer.sort(key=lambda node: fmean([parent.x for parent in node.parents] or [node.x]))
            position_layer(layer)
        for layer, next_layer in reversed(list(pairwise(layers))):
            layer.sort(key=lambda node: fmean([child.x for child in next_layer if node in child.parents] or [node.x]))
            position_layer(layer)
    return diagram_width


def _render_edge(parent: _DiagramNode, child: _DiagramNode) -> Markup:
    """Return the SVG curve from `parent` to `child`. It ends in an arrowhead, or passes through a dummy node."""
    # The end is shifted toward the parent, so that the arrowheads of several edges do not coincide.
    max_offset = max(child.width / 2 - _CORNER_CLEARANCE_PIXELS, 0)
    end_x = child.x + max(-max_offset, min((parent.x - child.x) / 4, max_offset))
    start_y = parent.y + _NODE_HEIGHT_PIXELS / 2
    end_y = child.y - _NODE_HEIGHT_PIXELS / 2 - _ARROWHEAD_LENGTH_PIXELS
    middle_y = (start_y + end_y) / 2
    path = f"M{parent.x:.1f} {start_y}C{parent.x:.1f} {middle_y} {end_x:.1f} {middle_y} {end_x:.1f} {end_y}"
    arrowhead = ""
    if child.role:
        arrowhead = f'<path d="M{end_x - 4:.1f} {end_y}h8l-4 {_ARROWHEAD_LENGTH_PIXELS}z" fill="#737d8a"/>'
    else:
        path += f"V{child.y + _NODE_HEIGHT_PIXELS / 2}"
    return Markup(f'<path d="{path}" fill="none" stroke="#737d8a" stroke-width="1.2"/>{arrowhead}')


def _render_node(node: _DiagramNode) -> Markup:
    """Return the SVG box and label of `node`. An indexed variable is drawn as a stack of two boxes."""
    style = _NODE_STYLES_BY_ROLE[node.role]
    left = node.x - node.width / 2
    top = node.y - _NODE_HEIGHT_PIXELS / 2
    offsets = (_STACK_OFFSET_PIXELS, 0) if node.subscript else (0,)
    boxes = "".join(
        f'<rect x="{left + offset:.1f}" y="{top + offset}" width="{node.width}" '
        f'height="{_NODE_HEIGHT_PIXELS}" rx="{style.corner_radius}" {style.svg_attributes}/>'
        for offset in offsets
    )
    text = Markup('<text x="{:.1f}" y="{}" fill="#1d232b">{}<tspan dy="4" font-size="10.5">{}</tspan></text>')
    return Markup(boxes) + text.format(node.x, node.y + _BASELINE_OFFSET_PIXELS, node.label, node.subscript)
