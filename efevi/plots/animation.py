"""An episode, step by step: the world, the belief and the planned action."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Polygon, Rectangle
from PIL import Image

from efevi.agents.episodes import Episode
from efevi.errors import check_type
from efevi.plots.canvas import AMBER, BLUE, GREEN, GREY, INK, RED, check_path, new_figure, write
from efevi.tasks.task import Scene, Task

FILLS = {
    "floor": "white",
    "wall": "#5b626b",
    "good": to_rgba(GREEN, 0.45),
    "bad": to_rgba(RED, 0.4),
    "notable": to_rgba(AMBER, 0.45),
}
FRAME_MILLISECONDS = 900
CENTRED: dict[str, Any] = {"ha": "center", "va": "center"}


def draw_moment(task: Task, episode: Episode, step: int) -> Figure:
    """One step of an episode."""
    check_type("task", task, Task, "a task of efevi.tasks, which knows how to draw its world")
    moments = episode.moments[: step + 1]
    moment, scene = moments[-1], task.scene(moments[-1].percept.state, moments[-1].belief)
    trail = [task.scene(earlier.percept.state, earlier.belief).agent for earlier in moments]
    figure = new_figure(8.4, 3.1)
    world, belief, action = figure.subplots(1, 3, width_ratios=(1.1, 1, 1))
    _draw_world(world, scene, trail)
    world.set_title(f"Step {step}")

    if all(isinstance(answer, tuple) for answer in scene.belief):
        _draw_heat(belief, scene)
    else:
        _draw_bars(belief, scene.belief, chosen=None)
    belief.set_title(f"Belief: {scene.question}")

    if moment.action is None:
        result = "Success" if moment.percept.reward > 0 else "Failure"
        action.axis("off")
        action.text(0.5, 0.5, f"{result}\nreturn {episode.total_reward:g}", size=15, **CENTRED)
    else:
        _draw_decision(action, task, moment)
    return figure


def animate(task: Task, episode: Episode, path: str | Path) -> None:
    """Save an episode as a GIF."""
    check_path(path, animated=True)
    frames = []
    for step in range(len(episode.moments)):
        draw_moment(task, episode, step).savefig(frame := io.BytesIO(), format="png", dpi=90)
        frames.append(Image.open(frame).convert("RGB"))
    durations = [FRAME_MILLISECONDS] * (len(frames) - 1) + [2 * FRAME_MILLISECONDS]
    frames[0].save(
        picture := io.BytesIO(),
        "GIF",
        save_all=True,
        append_images=frames[1:],
        duration=durations,
        loop=0,
    )
    write(path, picture)


def _draw_decision(axes: Axes, task: Task, moment: Any) -> None:
    """The plan's probabilities, or only the action where an earlier plan is being followed."""
    actions = task.model.action
    followed = {actions.label(u): float(u == moment.action) for u in range(actions.size)}
    _draw_bars(axes, moment.plan.named_probs if moment.plan else followed, moment.action)
    axes.set_title(f"Planned action: {actions.label(moment.action)}")


def _draw_grid(axes: Axes, fills: Mapping[tuple[int, int], Any]) -> None:
    for (x, y), fill in fills.items():
        axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=fill, edgecolor=GREY))
    axes.autoscale_view()
    axes.set_aspect("equal")
    axes.axis("off")


def _caption_size(scene: Scene) -> float:
    return min(11, 46 / len({x for x, _ in scene.tiles}))


def draw_tiles(axes: Axes, scene: Scene) -> None:
    """The cells of a scene and their captions, without the agent."""
    _draw_grid(axes, {cell: FILLS[look] for cell, (look, _) in scene.tiles.items()})
    for (x, y), (_, caption) in scene.tiles.items():
        axes.text(x, y + 0.33, caption, size=_caption_size(scene), color=INK, **CENTRED)


def _draw_world(axes: Axes, scene: Scene, trail: list[tuple[int, int]]) -> None:
    draw_tiles(axes, scene)
    axes.plot(*zip(*trail, strict=True), color=BLUE, alpha=0.4, linewidth=2.5)
    x, y = scene.agent
    if scene.heading is None:
        axes.add_patch(Circle((x, y), 0.19, color=BLUE, zorder=3))
        return
    dx, dy = (0.3 * part for part in scene.heading)
    corners = [(x + dx, y + dy), (x - dx - dy, y - dy + dx), (x - dx + dy, y - dy - dx)]
    axes.add_patch(Polygon(corners, color=BLUE, zorder=3))


def _draw_heat(axes: Axes, scene: Scene) -> None:
    chances = {cell: min(scene.belief.get(cell, 0), 1) for cell in scene.tiles}
    _draw_grid(axes, {cell: to_rgba(BLUE, 0.9 * chance**0.5) for cell, chance in chances.items()})
    for (x, y), chance in chances.items():
        if chance >= 0.005:
            colour = "white" if chance > 0.5 else INK
            axes.text(x, y, f"{chance:.0%}", size=_caption_size(scene), color=colour, **CENTRED)


def _draw_bars(axes: Axes, chances: Mapping[Any, float], chosen: int | None) -> None:
    colours = [BLUE if chosen in (None, place) else GREY for place in range(len(chances))]
    axes.bar([str(label) for label in chances], list(chances.values()), color=colours)
    axes.set(ylim=(0, 1), ylabel="probability")
    axes.tick_params(labelsize=8)
    axes.tick_params("x", labelrotation=90 * (len(chances) > 5))
    axes.spines[["top", "right"]].set_visible(False)
