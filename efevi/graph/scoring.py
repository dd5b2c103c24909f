"""Apply the terms of a schedule to a local belief. Every planner scores through this module.

A *score* is a share of −G, so that higher is better.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Scalar

from efevi.graph import edges
from efevi.graph.nodes import Node, Step
from efevi.graph.schedule import Term
from efevi.probability import joint, logs
from efevi.probability.joint import Axes, Block, Conditional
from efevi.probability.tables import Sparse

FEW_ENTRIES = 64


@dataclasses.dataclass(frozen=True)
class LocalBelief:
    """The belief within one slice: blocks over some state edges, and known values of the rest."""

    blocks: Sequence[Block]
    known: Mapping[str, Array]
    sizes: Mapping[str, int]


def as_previous(blocks: Iterable[Block]) -> list[Block]:
    """Hand blocks over state edges on to the next slice."""
    return [Block(tuple(edges.previous(edges.name(e)) for e in b.axes), b.values) for b in blocks]


def score(terms: Iterable[Term], local: LocalBelief, step: Step) -> Scalar:
    """Σ weight × E[log-message] over the terms, at one step."""
    return sum(summands(terms, local, step), jnp.zeros(()))


def summands(terms: Iterable[Term], local: LocalBelief, step: Step) -> list[Array]:
    """Scalars that add up to `score`. Fixed messages on the same edges share one."""
    found = []
    tables: dict[Axes, Array] = {}
    for term in terms:
        node = term.node
        if not node.fixed:
            found.append(node_score(node, _belief_on_edges(term, local), step))
            continue
        message = _message_on_states(term, local, step)
        if node.sum_product:
            belief = joint.marginal(local.blocks, message.axes).values
            found.append(logs.scale(node.weight, logs.logsumexp(logs.log(belief) + message.values)))
        else:
            weighted = logs.scale(node.weight, message.values)
            tables[message.axes] = tables.get(message.axes, 0) + weighted
    for axes, table in tables.items():
        found.append(logs.expect_table(joint.marginal(local.blocks, axes).values, table))
    return found


def node_score(node: Node, belief: Array, step: Step) -> Scalar:
    """A node's weight × E[log-message], given the joint belief on the edges that it reads."""
    message = _checked(node, node.log_message(belief, step), belief.shape)
    if node.may_forbid:
        return logs.scale(node.weight, logs.expect(belief, message))
    return node.weight * logs.add_rows((belief * message).reshape(-1))


def _checked(node: Node, message: Array, shape: tuple[int, ...]) -> Array:
    message = jnp.asarray(message, float)
    if message.shape not in (shape, ()):
        raise ValueError(
            f"Node {node.name!r} sent a message of shape {message.shape}, but it reads "
            f"{list(node.reads)}, so the shape must be {shape}, or () for a scalar."
        )
    return message


def _message_on_states(term: Term, local: LocalBelief, step: Step) -> Block:
    """Pass a fixed message back through the tables between its node and the states."""
    node = term.node
    shape = tuple(local.sizes[edge] for edge in node.reads)
    values = jnp.broadcast_to(_checked(node, node.log_message(None, step), shape), shape)
    message = Block(node.reads, values).given(local.known)
    for table in reversed(term.via):
        message = joint.pull(table.given(local.known), message)
    return message


def _belief_on_edges(term: Term, local: LocalBelief) -> Array:
    """Pass the belief forward through the tables between the states and a node."""
    reads = term.node.reads
    tables = [table.given(local.known) for table in term.via]
    if term.node.ignores_labels and tables and tables[-1].output == reads[0]:
        tables[-1] = _renumbered(tables[-1])
    uncertain = joint.predict(tables, local.blocks, [e for e in reads if e not in local.known])
    certain = [
        Block((edge,), jax.nn.one_hot(local.known[edge], local.sizes[edge]))
        for edge in reads
        if edge in local.known
    ]
    return joint.marginal([uncertain, *certain], reads).values


def _renumbered(step: Conditional) -> Conditional:
    """Number only the few outputs that a sparse table lists, so that cost follows its entries."""
    table = step.table
    if not isinstance(table, Sparse) or table.indices.size > min(FEW_ENTRIES, table.size - 1):
        return step
    listed = table.indices.reshape(-1)
    first = jnp.argmax(listed[:, None] == listed, 1).reshape(table.indices.shape)
    return step.replace(table=Sparse(first, table.probs, listed.size))
