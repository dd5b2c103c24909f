"""The one translation from a model to a factor graph."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import digamma

from efevi.errors import listing
from efevi.graph import edges, forney, nodes
from efevi.graph.nodes import Node
from efevi.model.model import Model
from efevi.model.structure import Structure
from efevi.probability import logs
from efevi.probability.tables import as_dense, column_entropies, rearrange

if TYPE_CHECKING:
    import networkx as nx

Form = Literal["state", "outcome", "contingent"]


def default_form(model: Model) -> Form:
    """The state form for a model with a goal and no preferences, else the outcome form."""
    has_preferences = model.C is not None or model.reward is not None
    return "state" if model.goal is not None and not has_preferences else "outcome"


def factor_graph(
    model: Model,
    form: Form,
    *,
    epistemic: Array,
    novelty: Array | None,
    extra: Sequence[Node],
    without: Sequence[str],
    entropies: Sequence[Array | None] | None = None,
) -> "nx.DiGraph":
    """One time slice of the model, with a node for each term of expected free energy.

    The ``contingent`` form is the outcome form for plans that branch: it scores the entropy of the
    joint outcome, and takes the probability of the goal as a reward. `entropies` are those of
    the columns of each A, where they are already known.
    """
    transitions, observations = _transitions(model), _observations(model)
    weights = jnp.broadcast_to(epistemic, (len(observations),))
    terms = [
        *_preferences(model, form),
        *_exploration(form, transitions, observations, weights),
        *_ambiguity(observations, weights, entropies or [None] * len(observations)),
        *([] if novelty is None else _novelty(model, transitions, observations, novelty)),
        *extra,
    ]
    sizes = {edges.ACTION: model.num_actions}
    sizes |= {edges.outcome(modality.name): modality.size for modality in model.modalities}
    for factor in model.factors:
        sizes[edges.state(factor.name)] = sizes[edges.previous(factor.name)] = factor.size
    return forney.connect(
        [*transitions, *observations],
        _remove(terms, without),
        None if model.action_prior is None else logs.log(model.action_prior),
        sizes,
        branch_on=[table.output for table in observations if form == "contingent"],
    )


def _remove(terms: Sequence[Node], without: Sequence[str]) -> list[Node]:
    """Drop terms by full name, as in ``Ambiguity(cue)``, or by kind, as in ``Ambiguity``."""
    names = [{term.name, term.name.partition("(")[0]} for term in terms]
    for name in without:
        if not any(name in aliases for aliases in names):
            known = listing([term.name for term in terms], most=40)
            raise ValueError(f"without names {name!r}, but the graph's terms are {known}.")
    return [term for term, aliases in zip(terms, names, strict=True) if aliases.isdisjoint(without)]


def _states(
    model: Model, factors: Sequence[int], edge: Callable[[str], str] = edges.state
) -> tuple[str, ...]:
    return tuple(edge(model.factors[factor].name) for factor in factors)


def _transitions(model: Model) -> list[nodes.Transition]:
    made = []
    for f, table in enumerate(model.B):
        inputs = _states(model, model.B_dependencies[f], edges.previous)
        if table.shape[-1] > 1:
            inputs += (edges.ACTION,)
        else:
            table = rearrange(table, lambda part: part[..., 0])
        columns = model.structure.factor_actions[:, f]
        made.append(nodes.Transition(edges.state(model.factors[f].name), inputs, table, columns))
    return made


def _observations(model: Model) -> list[nodes.Observation]:
    structure = model.structure
    return [
        nodes.Observation(
            edges.outcome(model.modalities[m].name),
            _states(model, model.A_dependencies[m]) + ((edges.ACTION,) if controls else ()),
            model.A[m],
            structure.modality_actions[:, m],
        )
        for m, controls in enumerate(structure.A_action_dependencies)
    ]


def _preferences(model: Model, form: Form) -> list[Node]:
    made: list[Node] = [
        nodes.Preference(table, reads=(edges.outcome(m.name),), name=f"Preference({m.name})")
        for m, table in zip(model.modalities, model.C or (), strict=False)
        if table is not None
    ]
    if model.goal is not None:
        reads = _states(model, model.structure.goal_dependencies)
        if form == "contingent":
            made.append(nodes.GoalReward(model.goal, reads=reads, name="Goal"))
        else:
            made.append(nodes.Goal(logs.log(model.goal), reads=reads))
    if model.reward is not None:
        reads = (*_states(model, model.structure.reward_dependencies, edges.previous), edges.ACTION)
        made.append(nodes.Reward(model.reward, reads=reads))
    if model.action_mask is not None:
        reads = (*_states(model, model.structure.mask_dependencies, edges.previous), edges.ACTION)
        made.append(nodes.Mask(jnp.where(model.action_mask, 0.0, -jnp.inf), reads=reads))
    return made


def _named(kind: str, edge: str) -> str:
    return f"{kind}({edges.name(edge)})"


def labelled_term(term: str, structure: Structure, form: Form) -> str:
    """The name that a term of a model without labels has in the model with them."""
    kind, _, inside = term.removesuffix(")").partition("(")
    if not inside:
        return term
    edge, colon, number = inside.rpartition(":")
    is_factor = edge == "state" or (kind, form) == ("Exploration", "state")
    variables = structure.factors if is_factor else structure.modalities
    return f"{kind}({edge}{colon}{variables[int(number)].name})"


def _exploration(
    form: Form,
    transitions: Sequence[nodes.Transition],
    observations: Sequence[nodes.Observation],
    weights: Array,
) -> list[Node]:
    if form == "state":
        moved = [(t.output, *t.inputs) for t in transitions if edges.ACTION in t.inputs]
        targets = [(reads, weights.max()) for reads in moved]
    else:
        outcomes = [observation.output for observation in observations]
        # By the chain rule, each outcome given the earlier ones sums to their joint entropy.
        given = [outcomes[:m] if form == "contingent" else [] for m in range(len(outcomes))]
        targets = [((edge, *given[m]), weights[m]) for m, edge in enumerate(outcomes)]
    return [
        nodes.Exploration(reads=reads, weight=weight, name=_named("Exploration", reads[0]))
        for reads, weight in targets
    ]


def _ambiguity(
    observations: Sequence[nodes.Observation], weights: Array, entropies: Sequence[Array | None]
) -> list[Node]:
    return [
        nodes.Ambiguity(
            -observation.per_action(
                column_entropies(observation.table) if known is None else known
            ),
            reads=observation.inputs,
            weight=weights[m],
            name=_named("Ambiguity", observation.output),
        )
        for m, (observation, known) in enumerate(zip(observations, entropies, strict=True))
    ]


def _novelty(
    model: Model,
    transitions: Sequence[nodes.Transition],
    observations: Sequence[nodes.Observation],
    weight: Array,
) -> list[Node]:
    made: list[Node] = []
    learned = [
        *zip(observations, model.pA or (), strict=False),
        *zip(transitions, model.pB or (), strict=False),
    ]
    for node, counts in learned:
        if counts is None:
            continue
        table = as_dense(node.table)
        gain = _information_gain(counts).reshape(table.shape)
        table, gain = node.per_action(table), node.per_action(gain)
        name = f"Novelty({node.output})"
        made.append(nodes.Novelty(table, gain, reads=node.inputs, weight=weight, name=name))
    return made


def _information_gain(counts: Array) -> Array:
    """KL[Dir(a + one count) ‖ Dir(a)] for each entry. Entries without counts are not learned."""

    def excess(a: Array) -> Array:
        # ψ(a + 1) − ln a, whose two terms cancel for large a: use its series there.
        small, inverse = jnp.minimum(a, 100), 1 / jnp.maximum(a, 100)
        series = inverse / 2 - inverse**2 / 12 + inverse**4 / 120
        return jnp.where(a < 100, digamma(small + 1) - jnp.log(small), series)

    gain = excess(logs.nonzero(counts)) - excess(logs.nonzero(counts.sum(0)))
    return jnp.where(counts > 0, gain, 0)
