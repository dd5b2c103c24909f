"""The names of a time slice's edges. In a Forney graph, each edge is a variable."""

ACTION = "action"


def state(factor: str) -> str:
    """A factor after this step's action."""
    return f"state:{factor}"


def previous(factor: str) -> str:
    """A factor before this step's action."""
    return f"previous:{factor}"


def outcome(modality: str) -> str:
    """A modality after this step's action."""
    return f"outcome:{modality}"


def kind(edge: str) -> str:
    """``state``, ``previous``, ``outcome`` or ``action``."""
    return edge.partition(":")[0]


def name(edge: str) -> str:
    """The factor or modality on an edge."""
    return edge.partition(":")[2]
