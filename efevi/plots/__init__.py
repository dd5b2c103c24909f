"""Pictures of episodes, graphs and plans. Each function that draws returns a Matplotlib figure."""

from efevi.plots.animation import animate, draw_moment
from efevi.plots.bounds import plot_bounds
from efevi.plots.branches import draw_branches
from efevi.plots.canvas import check_path, save
from efevi.plots.convergence import plot_convergence
from efevi.plots.episode import plot_action_probs, plot_beliefs, plot_terms
from efevi.plots.forney import draw_graph

__all__ = [
    "animate",
    "check_path",
    "draw_branches",
    "draw_graph",
    "draw_moment",
    "plot_action_probs",
    "plot_beliefs",
    "plot_bounds",
    "plot_convergence",
    "plot_terms",
    "save",
]
