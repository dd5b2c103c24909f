"""The free energy of a plan at each iteration."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from efevi.errors import check_type
from efevi.planners.result import Plan
from efevi.plots.canvas import BLUE, new_figure


def plot_convergence(plan: Plan) -> Figure:
    """Plot `Plan.free_energy`. It need not fall, since each iteration brings new messages."""
    check_type("plan", plan, Plan, "the Plan that efevi.plan returned")
    figure = new_figure(5.2, 3.2)
    axes = figure.subplots()
    axes.plot(range(1, plan.iterations + 1), plan.free_energy, "o-", color=BLUE)
    verdict = "Converged" if plan.converged else "Not converged"
    axes.set(xlabel="iteration", ylabel="free energy (nats)")
    axes.set_title(
        f"{verdict} at iteration {plan.iterations}, residual {plan.residual:.1g}", size=11
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    return figure
