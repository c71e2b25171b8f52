"""The graph search over patient hashes."""

from collections.abc import Callable, Iterable


def find_reachable[Node](
    start_nodes: Iterable[Node], get_neighbours: Callable[[Node], set[Node]]
) -> set[Node]:
    """`start_nodes`, and all nodes that a path from one of them reaches."""
    visited = set(stack := list(start_nodes))
    while stack:
        new_nodes = get_neighbours(stack.pop()) - visited
        visited |= new_nodes
        stack += new_nodes
    return visited
