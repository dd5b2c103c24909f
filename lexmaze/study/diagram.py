"""The two tasks side by side (the paper's Figure 1).

Matplotlib joins Arabic letters and sets them right to left by itself, in its own DejaVu Sans.
"""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch

from lexmaze.maze import LINKS

_PLACES = {
    "hint": (0, 0),
    "target": (0, 1.65),
    "answer": (0, 3.3),
    "R1": (-2.3, 3.3),
    "R2": (2.3, 3.3),
}
_FILLS = {"hint": "#d5efe3", "target": "#eeeeee", "answer": "#eeeeee"}
_RESPONSE_FILL = "#d6e8f5"
_WIDTH, _HEIGHT = 1.7, 1.15

# Each stage's large label and its caption.
_SPATIAL = {
    "hint": ("Cue", "shows the\nrewarded side"),
    "target": ("Start", "side unknown"),
    "answer": ("Junction", "before the arms"),
    "R1": ("Left arm", "reward or loss"),
    "R2": ("Right arm", "reward or loss"),
}
_LEXICAL = {
    "hint": ("Hint", "supports\nR1 or R2"),
    "target": ("كتب", "ambiguous target"),
    "answer": ("Answer gate", "before a response"),
    "R1": ("كَتَبَ", "R1: kataba,\n“he wrote”"),
    "R2": ("كُتُب", "R2: kutub,\n“books”"),
}


def task_diagram() -> Figure:
    """Arrows are the moves that a command can make. Any other command stays put."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    spatial, lexical = figure.subplots(1, 2)
    _draw_maze(spatial, "A  Spatial T-maze", _SPATIAL, "Hidden state:\nthe rewarded side")
    _draw_maze(lexical, "B  Lexical T-maze", _LEXICAL, "Hidden state:\nthe intended reading")
    return figure


def _draw_maze(axes: Axes, title: str, labels: dict[str, tuple[str, str]], hidden: str) -> None:
    boxes = {}
    for stage, (x, y) in _PLACES.items():
        boxes[stage] = FancyBboxPatch(
            (x - _WIDTH / 2, y - _HEIGHT / 2),
            _WIDTH,
            _HEIGHT,
            boxstyle="round,pad=0.02,rounding_size=0.1",
            facecolor=_FILLS.get(stage, _RESPONSE_FILL),
            edgecolor="#555555",
            linewidth=0.8,
        )
        axes.add_patch(boxes[stage])
        name, caption = labels[stage]
        font = {"size": 10, "weight": "bold"} if name.isascii() else {"size": 18}
        axes.text(x, y + 0.07, name, ha="center", family="DejaVu Sans", fontdict=font)
        axes.text(x, y - 0.33, caption, ha="center", va="center", size=7.5, linespacing=1)
    for one, other in map(sorted, LINKS):
        arrow = FancyArrowPatch(
            _PLACES[one],
            _PLACES[other],
            patchA=boxes[one],
            patchB=boxes[other],
            arrowstyle="<|-|>",
            mutation_scale=9,
            color="#333333",
        )
        axes.add_patch(arrow)
    axes.text(-2.3, 0.75, hidden, ha="center", va="center", style="italic")
    axes.set(xlim=(-3.4, 3.4), ylim=(-0.65, 4), title=title)
    axes.set_axis_off()
