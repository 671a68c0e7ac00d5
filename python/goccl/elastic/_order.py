"""The fixed order of a sum, as a binary tree over the shards. A node is the range of shards under it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Container, Mapping, Sequence

    from torch import Tensor


def halves(node: range) -> tuple[range, range]:
    left = 1 << (len(node) - 1).bit_length() - 1
    return node[:left], node[left:]


def subtrees(owners: Sequence[int], node: range) -> dict[range, int]:
    """Return the largest nodes whose shards have one owner, with that owner, from left to right."""
    if len(set(owners[node.start : node.stop])) == 1:
        return {node: owners[node.start]}
    left, right = halves(node)
    return subtrees(owners, left) | subtrees(owners, right)


def is_order_of_ranks(nodes: Mapping[range, int], ranks: int) -> bool:
    """Report whether an all-reduce of one node from each rank adds them in the order of the tree."""
    sizes = [len(node) for node in nodes]
    return list(nodes.values()) == list(range(ranks)) and len(set(sizes[:-1])) == 1 and sizes[-1] <= sizes[0]


def merges(shard: int, held: Container[range], root: range) -> tuple[list[range], range]:
    """Return the held nodes to which a new shard is added, one after another, and the node that this makes."""
    if len(root) == 1:
        return [], root
    own, other = halves(root) if shard in halves(root)[0] else reversed(halves(root))
    chain, node = merges(shard, held, own)
    return ([*chain, other], root) if node == own and other in held else (chain, node)


def total(parts: Mapping[range, Tensor], node: range) -> Tensor:
    """Add up the parts under a node. It changes none of them."""
    if node in parts:
        return parts[node]
    left, right = halves(node)
    return total(parts, left) + total(parts, right)
