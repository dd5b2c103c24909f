"""Redraw the pictures of tasks and graphs: `python docs/pictures.py`."""

from pathlib import Path

import efevi
from efevi import plots, tasks

IMAGES = Path(__file__).parent / "images"


def main() -> None:
    efevi.enable_compile_cache()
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


if __name__ == "__main__":
    main()
