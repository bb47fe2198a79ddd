"""Forests of tokens, described twice: by ancestry for the oracles, and by tables for the kernels."""

from typing import NamedTuple

import numpy as np

from pallas_kernels import KeyRanges, Segment

EDGES = (0, 1, 63, 64, 65, 127, 128, 129)


class Node(NamedTuple):
    length: int
    parent: int | None = None
    bidirectional: bool = False


class Forest:
    """`nodes`, in depth-first order, laid out in a pack of `tokens`. Each starts on a multiple of `align`."""

    def __init__(self, nodes, tokens, align=1):
        self.nodes, self.tokens = nodes, tokens
        self.spans, self.tips = [], []
        self.parent = np.full(tokens, -1)
        self.real = np.zeros(tokens, bool)
        end = 0
        for node in nodes:
            start = -(-end // align) * align
            end = start + node.length
            above = -1 if node.parent is None else self.tips[node.parent]
            self.parent[start:end] = [above, *range(start, end)][: node.length]
            self.real[start:end] = True
            self.spans.append(range(start, end))
            self.tips.append(end - 1 if node.length else above)
        assert end <= tokens

    def sees(self):
        """The dense mask: a token sees itself, its ancestors, and the rest of its span if that is bidirectional."""
        mask = np.diag(self.real)
        for node, span in zip(self.nodes, self.spans, strict=True):
            if node.bidirectional:
                mask[np.ix_(span, span)] = True
        for token in np.flatnonzero(self.parent >= 0):
            mask[token] |= mask[self.parent[token]]
        return mask

    def ranges(self):
        ends = [span.stop for span in self.spans]
        for index, node in reversed(list(enumerate(self.nodes))):
            if node.parent is not None:
                ends[node.parent] = max(ends[node.parent], ends[index])
        first, last = np.zeros((2, self.tokens), np.int32)
        for node, span, end in zip(self.nodes, self.spans, ends, strict=True):
            first[span], last[span] = span.start if node.bidirectional else span, end
        return KeyRanges(first, last)

    def roots(self):
        return np.flatnonzero(self.real & (self.parent < 0)).tolist()

    def branch_points(self):
        return sorted({int(p) for token, p in enumerate(self.parent) if p >= 0 and p != token - 1})

    def segments(self, sources, targets):
        """`sources` maps a root to its slot, and `targets` a token to the slot for the state after it."""
        follows = (self.parent >= 0) & (self.parent == np.arange(self.tokens) - 1)
        segments = []
        for start in np.flatnonzero(self.real & ~follows).tolist():
            length = 1 + int(np.argmin(np.append(follows[start + 1 :], False)))
            saves = tuple((t + 1 - start, targets[t]) for t in range(start, start + length) if t in targets)
            source = targets[self.parent[start]] if self.parent[start] >= 0 else sources.get(start, -1)
            segments.append(Segment(start, length, source, saves))
        return segments

    def with_nan_padding(self, array):
        return np.where(self.real.reshape(-1, *[1] * (array.ndim - 1)), array, np.nan).astype(array.dtype)


def random_forest(seed, tokens, align=1):
    rng = np.random.default_rng(seed)
    nodes, path, end = [], [], 0
    for _ in range(12):
        length = int(rng.choice([1, 2, 3, 15, 16, 17, 33, 63, 64, 65]))
        if -(-end // align) * align + length > tokens:
            continue
        end = -(-end // align) * align + length
        path = path[: rng.integers(min(len(path), 4) + 1) + rng.integers(2)]
        nodes.append(Node(length, path[-1] if path else None, bool(rng.random() < 0.3)))
        path.append(len(nodes) - 1)
    return Forest(nodes, tokens, align)


def edge_forests(tokens):
    """Rows that end at each awkward place, and packs that are cut there in each way."""
    for edge in (*EDGES, tokens):
        rest = tokens - edge
        yield Forest([Node(edge)], tokens)
        yield Forest([Node(edge, bidirectional=True), Node(rest)], tokens)
        yield Forest([Node(edge, bidirectional=True), Node(rest, 0)], tokens)
        yield Forest([Node(edge), Node(rest // 2, 0), Node(rest - rest // 2, 0, bidirectional=True)], tokens)


def many_forests(tokens):
    yield from edge_forests(tokens)
    yield from (random_forest(seed, tokens) for seed in range(8))
    yield from (random_forest(seed, tokens, align=64) for seed in range(2))
