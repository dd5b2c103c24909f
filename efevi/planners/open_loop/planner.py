"""The settings of the open-loop planner, and its choice between a tree and a lattice."""

import dataclasses
import math

from efevi.errors import whole_number
from efevi.model.model import Model
from efevi.planners import gradients, lattice
from efevi.planners.open_loop import guides, search, tree
from efevi.planners.open_loop.beliefs import Beliefs, with_possible_moves
from efevi.planners.planner import Planner
from efevi.planners.problem import Problem
from efevi.planners.solution import Report, Solution
from efevi.probability import joint
from efevi.probability.tables import column_probs

UNMERGED_LEAVES = 16
"""A whole tree is scored as it is if it has at most this many leaves per unit of width."""
FEW_STATES, UNMERGED_LEAVES_IF_FEW = 64, 64
UNMERGED_WORK = 2**14
"""Or at most this many numbers per unit of width: it is then as quick as merging, and exact."""
BRANCH_WORK = 2**17
"""The numbers in the branch of a tree that is scored at one time, which fit a processor's cache."""
BATCHED_WORK = 2**14
"""Trees whose last beliefs hold more numbers than this are scored one after another."""


@dataclasses.dataclass(frozen=True)
class OpenLoop(Planner):
    """pymdp's posterior over action sequences, on any model, in time linear in the horizon.

    Sequences that predict the same belief share a node. The answer is exact while the distinct
    beliefs of each step fit `width`. Past that, the others merge into their nearest kept belief,
    `Plan.merged` says how much weight they held, and narrower searches improve the best sequence.
    That sequence breaks no constraint, and `Plan.efe` is its true G.

    Parameters
    ----------
    width : int
        The most beliefs kept at each step.
    """

    width: int = lattice.DEFAULT_WIDTH

    def __post_init__(self) -> None:
        self.__dict__["width"] = whole_number("width", self.width)

    def shared_horizon(self, model: Model, horizon: int) -> int | None:
        """A tree grows with each step, so a horizon that may be scored whole has its own code."""
        sizes = [table.shape[0] for table in model.B if table.shape[-1] > 1]
        leaves = self.width * max(UNMERGED_LEAVES_IF_FEW, UNMERGED_WORK / max(sizes, default=1))
        may_be_tree = horizon <= tree.depth_to_pass(model.num_actions, leaves) - 1
        return None if may_be_tree else super().shared_horizon(model, horizon)

    def gains_from_batch(self, model: Model, horizon: int) -> bool:
        """A batch shares its kernels and its reading of the tables, but outgrows the cache."""
        if not self.has_fixed_work(model, horizon):
            return False
        links = [*model.structure.dynamic_links, *model.A_dependencies]
        groups = joint.linked_groups(range(len(model.B)), links)
        states = sum(math.prod(model.factors[f].size for f in group) for group in groups)
        entries = sum(column_probs(table).size for table in (*model.A, *model.B))
        return states * model.num_actions**horizon <= max(BATCHED_WORK, entries)

    def solve(self, problem: Problem) -> tuple[Solution, Report]:
        beliefs, actions = Beliefs(problem), problem.num_actions
        is_small = problem.schedule.num_states(problem.schedule.steered) <= FEW_STATES
        leaves = UNMERGED_LEAVES_IF_FEW if is_small else UNMERGED_LEAVES
        most = self.width * max(leaves, UNMERGED_WORK / beliefs.work)
        depth = tree.depth_to_pass(actions, self.width)
        if depth >= problem.horizon or tree.depth_to_pass(actions, most) > problem.horizon:
            return self._whole_tree(Beliefs(with_possible_moves(problem)))
        problem = with_possible_moves(
            gradients.refused(problem, problem.schedule.chain, _NO_GRADIENT)
        )
        width = min(self.width, actions**depth)
        # Each step stores its nodes, and the narrow lattices their messages as well.
        per_step = width * (12 * actions + 3 * beliefs.size) + guides.numbers_per_step(beliefs)
        self._reserve(beliefs, 2 * width * actions, width**2 * actions + problem.horizon * per_step)
        return search.solve(problem, width)

    def _whole_tree(self, beliefs: Beliefs) -> tuple[Solution, Report]:
        problem, actions = beliefs.problem, beliefs.problem.num_actions
        leaves = max(BRANCH_WORK / beliefs.work, lattice.DEFAULT_WIDTH)
        depth = min(tree.depth_to_pass(actions, leaves), problem.horizon)
        self._reserve(beliefs, 2 * actions**depth, 6 * actions**problem.horizon)
        return tree.solve(beliefs, depth)

    def _reserve(self, beliefs: Beliefs, held: int, other_numbers: int) -> None:
        problem = beliefs.problem
        problem.reserve(
            f"OpenLoop of width {self.width:,} on beliefs of {beliefs.size:,} numbers, with "
            f"{problem.num_actions:,} actions at horizon {problem.horizon:,},",
            held * (3 * beliefs.size + 2 * beliefs.largest_local) + other_numbers,
            "Lower the width or the horizon, pass factorised=True, or raise memory_limit.",
        )


_NO_GRADIENT = (
    "OpenLoop merges equal beliefs at this horizon, so its gradient in B or in the belief would be "
    "wrong. Differentiate in A, C, gamma or epistemic, use VMP() where it is exact, or set width "
    f"to at least actions**horizon / {UNMERGED_LEAVES} so that nothing is merged."
)
