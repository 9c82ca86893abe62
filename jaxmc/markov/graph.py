"""What follows from which moves are possible, however unlikely they are."""

from typing import Any, NamedTuple

import numpy as np

from jaxmc.markov.inputs import as_matrix

_MOST_LISTED = 4


class CommunicatingClass(NamedTuple):
    """States that can all reach each other.

    Attributes:
        states: Their indices, rising.
        recurrent: Whether the class is closed. If not, its states are transient.
        period: The gcd of the lengths of its cycles; 0 for a state that cannot return.
    """

    states: np.ndarray
    recurrent: bool
    period: int


def communicating_classes(P: Any) -> list[CommunicatingClass]:
    """All classes, in the order of their first states."""
    return classes_of(as_matrix(P))


def is_irreducible(P: Any) -> bool:
    """Whether every state can reach every other."""
    return len(communicating_classes(P)) == 1


def period(P: Any) -> int:
    """The period of an irreducible chain; 1 if it is aperiodic.

    Raises:
        ValueError: The chain is reducible.
    """
    classes = communicating_classes(P)
    if len(classes) > 1:
        raise ValueError(
            f"The chain is reducible, with {len(classes)} classes, so it has no one period. "
            "communicating_classes(P) gives the period of each."
        )
    return classes[0].period


def classes_of(P: np.ndarray) -> list[CommunicatingClass]:
    from scipy import sparse

    possible = P > 0
    if possible.all():
        return [CommunicatingClass(np.arange(len(P)), True, 1)]
    labels = sparse.csgraph.connected_components(sparse.csr_array(possible), connection="strong")[1]
    leaves = (possible & (labels[:, None] != labels)).any(1)
    members = (np.flatnonzero(labels == label) for label in dict.fromkeys(labels.tolist()))
    return [
        CommunicatingClass(states, not leaves[states].any(), _period(within(possible, states)))
        for states in members
    ]


def within(matrix: np.ndarray, states: np.ndarray) -> np.ndarray:
    """The rows and columns of these states, which are in rising order."""
    return matrix if len(states) == len(matrix) else matrix[np.ix_(states, states)]


def _period(possible: np.ndarray) -> int:
    from scipy import sparse

    if possible.diagonal().any() or len(possible) == 1:
        return int(possible.diagonal().any())
    graph = sparse.csr_array(possible)
    depth = sparse.csgraph.dijkstra(graph, indices=0, unweighted=True).astype(np.int32)
    origins, ends = graph.nonzero()
    return int(np.gcd.reduce(depth[origins] + 1 - depth[ends]))


def only_closed_class(P: np.ndarray) -> CommunicatingClass:
    """The class that holds the stationary law, if there is one law."""
    closed = [group for group in classes_of(P) if group.recurrent]
    if len(closed) > 1:
        firsts = ", ".join(str(group.states[0]) for group in closed[:_MOST_LISTED])
        raise ValueError(
            f"The chain is reducible, with {len(closed)} closed classes (those of the states "
            f"{firsts}{', ...' if len(closed) > _MOST_LISTED else ''}), so its stationary law is "
            "not unique. communicating_classes(P) lists them; pass the rows and columns of one."
        )
    return closed[0]
