"""Redraw the pictures of tasks, graphs and planners: `python docs/pictures.py`."""

import dataclasses
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

import efevi
from efevi import plots, tasks
from efevi.plots.animation import draw_tiles
from efevi.plots.canvas import BLUE, INK, RED, new_figure

IMAGES = Path(__file__).parent / "images"
WALKS = 20
AGENTS = {
    "KL control\nVMP(), epistemic=0": {"planner": efevi.VMP(), "epistemic": 0.0},
    "State form\nVMP()": {"planner": efevi.VMP()},
    "Outcome form\nOpenLoop()": {"planner": efevi.OpenLoop()},
    "Contingent plan\nClosedLoop(), epistemic=0": {"planner": efevi.ClosedLoop(), "epistemic": 0.0},
}


def main() -> None:
    efevi.enable_compile_cache()
    draw_tasks()
    draw_planners()


def draw_tasks() -> None:
    for task in (
        *(tasks.tmaze(), tasks.stochastic_maze(), tasks.doorkey(8, 3), tasks.wumpus()),
        *(tasks.reactivity_maze(), tasks.search(), tasks.rocksample()),
    ):
        episode = next(e for e in efevi.run_task(task, episodes=20) if e.total_reward > 0)
        plots.animate(task, episode, IMAGES / f"{task.name}.gif")
        plan = episode.moments[0].plan
        if task.name == "stochastic-maze":
            plots.save(plots.plot_convergence(plan), IMAGES / "stochastic-maze-convergence.png")
        if task.name == "reactivity-maze":
            plots.save(plots.plot_beliefs(episode), IMAGES / "episode-beliefs.png")
            plots.save(plots.plot_action_probs(episode), IMAGES / "episode-actions.png")
            plots.save(plots.plot_terms(episode), IMAGES / "episode-terms.png")
        if task.name == "tmaze":
            plots.save(plots.draw_moment(task, episode, 0), IMAGES / "tmaze-start.png")
            plots.save(plots.draw_graph(plan), IMAGES / "tmaze-graph.png")
            branching = next(efevi.run_task(task, "closed-loop")).moments[0].plan
            plots.save(plots.draw_branches(branching), IMAGES / "tmaze-branches.png")


def draw_planners() -> None:
    plots.save(compare_agents(tasks.tmaze()), IMAGES / "planners-cue.png")
    plots.save(compare_agents(noisy_tmaze()), IMAGES / "planners-noisy-cue.png")
    plots.save(compare_agents(tasks.stochastic_maze(), "marginal"), IMAGES / "planners-slips.png")


def noisy_tmaze() -> tasks.Task:
    """The T-maze with a cue that is right 9 times in 10, and that shows nothing from elsewhere."""
    task = tasks.tmaze()
    cue = np.zeros((3, 5, 2))
    cue[:2, 0], cue[2, 1:] = [[0.9, 0.1], [0.1, 0.9]], 1
    model = efevi.Model(
        [task.model.A[0], cue],
        task.model.B,
        D=task.model.D,
        A_dependencies=task.model.A_dependencies,
        goal=task.model.goal,
        states={factor.name: factor.labels for factor in task.model.factors},
    )
    world = efevi.Simulator(model, task.environment.reward, task.environment.terminal)
    return dataclasses.replace(task, model=model, environment=world)


def compare_agents(task: tasks.Task, vmp_chooses: str = "best") -> Figure:
    """A panel for each agent, with the walks of its simulated episodes."""
    figure = new_figure(9, 3.2)
    for axes, (title, settings) in zip(figure.subplots(1, 4), AGENTS.items(), strict=True):
        choose = vmp_chooses if isinstance(settings["planner"], efevi.VMP) else "best"
        agent = efevi.Agent(task.model, task.steps, countdown=True, choose=choose, **settings)
        episodes = efevi.run_episodes(agent, task.environment, episodes=WALKS)
        draw_walks(axes, task, list(episodes))
        axes.set_title(title, size=9)
    keys = [
        Line2D([], [], color=INK, marker="s", linestyle="", label="start"),
        Line2D([], [], color=BLUE, marker="o", label="an episode that succeeded"),
        Line2D([], [], color=RED, marker="X", label="an episode that failed"),
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure


def draw_walks(axes: Axes, task: tasks.Task, episodes: list[efevi.Episode]) -> None:
    """Each walk is shifted a little, so that all can be seen."""
    walks = [[task.scene(m.percept.state, m.belief) for m in e.moments] for e in episodes]
    first = walks[0][0]
    # A cell that pays in one episode and costs in another is left plain.
    tiles = {
        cell: tile if all(walk[0].tiles[cell] == tile for walk in walks) else ("floor", "arm")
        for cell, tile in first.tiles.items()
    }
    draw_tiles(axes, dataclasses.replace(first, tiles=tiles))
    shifts = np.random.default_rng(0).uniform((-0.25, -0.3), (0.25, 0.1), (len(walks), 2))
    for episode, walk, shift in zip(episodes, walks, shifts, strict=True):
        colour, end = (BLUE, "o") if episode.moments[-1].percept.reward > 0 else (RED, "X")
        path = np.array([scene.agent for scene in walk]) + shift
        axes.plot(*path.T, color=colour, alpha=0.45, linewidth=0.9)
        axes.plot(*path[-1], color=colour, marker=end, markersize=4)
    axes.plot(*first.agent, color=INK, marker="s", markersize=7)


if __name__ == "__main__":
    main()
