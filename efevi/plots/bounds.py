"""A solver's bounds over time."""

from matplotlib.figure import Figure

from efevi.errors import check_type
from efevi.planners.point_based.policy import Policy
from efevi.plots.canvas import BLUE, GREY, RED, new_figure


def plot_bounds(policy: Policy) -> Figure:
    """Plot `Policy.history`. The best value that any policy can earn lies in the shaded band."""
    check_type("policy", policy, Policy, "the Policy that efevi.solve returned")
    seconds, lower, upper = policy.history.T
    figure = new_figure(5.6, 3.4)
    axes = figure.subplots()
    axes.fill_between(seconds, lower, upper, step="post", color=GREY, alpha=0.25, linewidth=0)
    for name, bound, colour in (("upper", upper, RED), ("lower", lower, BLUE)):
        label = f"{name} bound, {bound[-1]:.6g} at the end"
        axes.step(seconds, bound, ".-", where="post", color=colour, label=label)
    axes.set(xlabel="seconds", ylabel="value at the start", xlim=(0, None))
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
