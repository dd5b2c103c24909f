"""The ways in which a planner finds its answer, and the passes that each of them makes."""

import enum


class Method(enum.IntEnum):
    """`Plan.method` shows the name in lower case."""

    TREE = 0
    LATTICE = 1
    MERGED_LATTICE = 2
    STATE_SWEEP = 3
    ITERATED_SWEEPS = 4
    STAGGERED_SWEEPS = 5
    CONTINGENT = 6
    VALUE_ITERATION = 7


_READ_SEQUENCE = "a max-product sweep and a walk along it, for the best sequence"
_ITERATE = (
    "  forward through {chain}",
    "  new epistemic messages from the posterior, where the form has them",
    _READ_SEQUENCE,
)
PASSES = {
    Method.TREE: (
        "forward on every sequence of actions, merging none",
        "sum and maximum over the sequences, with no sweep back through time",
    ),
    Method.LATTICE: (
        "forward on predicted beliefs, joining those that are equal",
        "backward on those beliefs, summing over actions",
        _READ_SEQUENCE,
    ),
    Method.MERGED_LATTICE: (
        "forward on predicted beliefs, until they outgrow the width",
        "backward through {chain}, for the guides",
        "forward on predicted beliefs, merging those past the width",
        "backward on those beliefs, with values and slopes, summing over actions",
        "forward and backward on narrow lattices, maximising over actions, in several rounds",
        "forward along the best real sequence, to score it",
    ),
    Method.STATE_SWEEP: ("backward through {chain}, summing over actions", _READ_SEQUENCE),
    Method.ITERATED_SWEEPS: (
        "in each iteration",
        "  backward through {chain}, summing over actions",
        *_ITERATE,
    ),
    Method.STAGGERED_SWEEPS: (
        "in each iteration",
        "  backward through {chain}, by one slice at all steps at once",
        *_ITERATE,
    ),
    Method.CONTINGENT: (
        "backward on states, for a guide and for beliefs that are not kept",
        "forward on posterior beliefs, branching on outcomes",
        "backward on those beliefs, choosing an action at each",
        "past the width, both again in each further round",
        "past the width, forward along simulated episodes, to score information",
    ),
    Method.VALUE_ITERATION: (
        "backward on states, choosing an action in each",
        "forward from the present belief for one step, branching on outcomes",
    ),
}
"""`{chain}` stands for the transitions of the factors that actions can change."""
