"""The `efevi` command."""

import argparse
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

import efevi
from efevi import console, solve_command, tasks
from efevi.agents.episodes import Episode
from efevi.presets import PLANNERS

TASKS: dict[str, tuple[Any, dict[str, Any]]] = {
    "tmaze": (tasks.tmaze, {}),
    "stochastic-maze": (tasks.stochastic_maze, {}),
    "doorkey": (
        tasks.doorkey,
        {
            "--size": {"type": int, "default": 6, "choices": (6, 8), "help": "side of the grid"},
            "--view": {"type": int, "default": 7, "help": "side of the view, odd (default 7)"},
        },
    ),
    "wumpus": (
        tasks.wumpus,
        {"--death-cost": {"type": float, "default": 1.0, "help": "gold pays 1 (default 1)"}},
    ),
    "reactivity-maze": (tasks.reactivity_maze, {}),
    "search": (
        tasks.search,
        {"--doors": {"type": int, "default": 0, "help": "gaps that may be shut, up to 8"}},
    ),
    "rocksample": (tasks.rocksample, {}),
}
PICTURES = {
    "gif": "animate the first episode",
    "graph": "draw the factor graph of its first plan",
    "convergence": "plot that plan's free energy at each iteration",
    "branches": "draw that plan's branches (closed-loop only)",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="efevi", description=efevi.__doc__)
    parser.add_argument("--version", action="version", version=efevi.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run = commands.add_parser("run", help="play a task")
    run.set_defaults(command=_run)
    solve_command.add_to(commands)
    named = run.add_subparsers(required=True, dest="task")
    for name, (build, own) in TASKS.items():
        task = named.add_parser(name, help=build.__doc__.splitlines()[0])
        task.add_argument(
            "--planner", choices=PLANNERS, help="by default, the one that suits the task"
        )
        task.add_argument("--horizon", type=int, help="how many steps a plan looks ahead")
        task.add_argument("--episodes", type=int, default=1)
        task.add_argument("--seed", type=int, default=0)
        task.add_argument("--gamma", type=float, help="precision")
        task.add_argument("--epistemic", type=float, help="weight of Exploration and Ambiguity")
        task.add_argument("--width", type=int, help="beliefs kept per step by a lattice planner")
        task.add_argument("--json", action="store_true", help="print only the scores, as JSON")
        for picture, purpose in PICTURES.items():
            task.add_argument(f"--{picture}", type=Path, metavar="PATH", help=purpose)
        task.set_defaults(own=[task.add_argument(flag, **how).dest for flag, how in own.items()])
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    with console.command("efevi"):
        options = _parser().parse_args(arguments)
        options.command(options)


def _run(options: argparse.Namespace) -> None:
    pictures = {name: path for name in PICTURES if (path := getattr(options, name))}
    for name, path in pictures.items():
        efevi.plots.check_path(path, animated=name == "gif")
    task = TASKS[options.task][0](**{name: getattr(options, name) for name in options.own})
    given = {
        n: v
        for n in ("gamma", "epistemic", "horizon", "width")
        if (v := getattr(options, n)) is not None
    }
    episodes = efevi.run_task(
        task, options.planner, episodes=options.episodes, seed=options.seed, **given
    )
    first = next(episodes)
    if not first.actions:
        print(
            "efevi: no plan reaches the goal within the horizon, so the episode fails.",
            file=sys.stderr,
        )
    _draw(task, first, pictures)
    if not options.json:
        print(_walk(task, first))
    everything = itertools.chain([first], episodes)
    scores = efevi.score_episodes(
        tqdm(everything, total=options.episodes, unit="episode", delay=3, leave=False, disable=None)
    )
    if options.json:
        means = (scores.success.mean, scores.steps.mean, scores.total_reward.mean)
        print(
            json.dumps(dict(zip(("success_rate", "mean_steps", "mean_return"), means, strict=True)))
        )
    elif scores.episodes > 1:
        print(
            f"\n{scores.episodes} simulated episodes, with 95% intervals\n"
            f"success {scores.success:.1%}\nsteps   {scores.steps:.2f}\n"
            f"return  {scores.total_reward:.3f}"
        )


def _draw(task: tasks.Task, episode: Episode, pictures: dict[str, Path]) -> None:
    if not pictures:
        return
    plots, plan = efevi.plots, episode.moments[0].plan
    drawers: dict[str, Any] = {
        "graph": plots.draw_graph,
        "convergence": plots.plot_convergence,
        "branches": plots.draw_branches,
    }
    figures = {path: drawers[name](plan) for name, path in pictures.items() if name != "gif"}
    if "gif" in pictures:
        plots.animate(task, episode, pictures["gif"])
    for path, figure in figures.items():
        plots.save(figure, path)


def _walk(task: tasks.Task, episode: Episode) -> str:
    """One line per step: where the agent is, what it believes and what it does."""
    rows = [("step", "at", "believes", "does")]
    for step, moment in enumerate(episode.moments):
        scene = task.scene(moment.percept.state, moment.belief)
        likeliest = sorted(scene.belief.items(), key=lambda item: -item[1])[:3]
        answers = ", ".join(
            f"{answer} {chance:.2f}" for answer, chance in likeliest if chance > 0.005
        )
        action = "" if moment.action is None else task.model.action.label(moment.action)
        rows.append(
            (str(step), scene.place, f"{scene.question}: {answers}" if answers else "", action)
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    result = "Success" if episode.moments[-1].percept.reward > 0 else "Failure"
    lines.append(
        f"{result} after {len(episode.actions)} steps, with return {episode.total_reward:g}."
    )
    if result == "Failure" and len(rows) > 3 and len({row[1] for row in rows[1:]}) == 1:
        lines.append(
            "It stayed put because, by its plan, no move was worth more. Other seeds differ."
        )
    return "\n".join(lines)
