"""Prompts as a tree, in which what several of them begin with is one node.

As in SGLang's RadixAttention (https://arxiv.org/abs/2312.07104), a node's keys are computed once.

A `Prefix` is a node. A pass through the model reads some nodes with a `PrefixCache`, and leaves
their keys in a `Page`. A `KeyTable` collects nodes' keys from their pages, for a later pass to
attend to or for a `RowCache` to decode from. A `PrefixMemory` keeps nodes from call to call.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from bytelatent.models.caches.row_states import RowStates


@dataclass(frozen=True, eq=False)
class Page:
    """The keys and values of the tokens that one pass has read. It lives while a node needs it."""

    tokens: int
    layers: dict[int, Tensor] = field(default_factory=dict)
    """Each is [keys and values, or one latent; tokens; heads; width]."""


class Prefix:
    """Some tokens that follow those of its `parent`, and, once they are read, what they left."""

    def __init__(self, parent: "Prefix | None", tokens: Sequence[int]) -> None:
        self.parent, self.tokens = parent, tokens
        self.start: int = 0 if parent is None else parent.stop
        self.stop: int = self.start + len(tokens)
        self.ends_a_prompt = False

        self.page: Page | None = None
        self.place_in_page = 0
        self.states: dict[int, tuple[RowStates, int]] = {}
        """By layer: the states after the last token, and which of their rows is this one's."""
        self.logits: Tensor | None = None
        """[vocabulary], of the next token. Only if it ends a prompt."""
        self.can_be_continued = True

    def drop_states(self) -> None:
        """A recurrent model can then go on only from the nodes below this one."""
        if self.states:
            self.states, self.can_be_continued = {}, False

    def chain(self, after: int = 0) -> list["Prefix"]:
        """From the first node that starts at position `after` down to this one."""
        nodes = []
        node: Prefix | None = self
        while node is not None and node.start >= after:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class KeyTable:
    """The keys of some nodes that have been read, laid end to end."""

    def __init__(self, nodes: Iterable[Prefix]) -> None:
        unique = list(dict.fromkeys(nodes))
        *starts, self.length = accumulate([0, *(len(node.tokens) for node in unique)])
        self._starts = dict(zip(unique, starts, strict=True))
        # Neighbours in a page make one slice, so that many short nodes cost few operations.
        self._slices: list[tuple[Page, slice]] = []
        for node in unique:
            assert node.page is not None
            start, stop = node.place_in_page, node.place_in_page + len(node.tokens)
            if self._slices:
                page, span = self._slices[-1]
                if page is node.page and span.stop == start:
                    start = span.start
                    self._slices.pop()
            self._slices.append((node.page, slice(start, stop)))

    def places(self, nodes: Iterable[Prefix]) -> Tensor:
        """Where each token of these nodes is in the table, on the host."""
        starts = [(self._starts[node], len(node.tokens)) for node in nodes]
        spans = [range(start, start + count) for start, count in starts]
        return torch.tensor([place for span in spans for place in span], dtype=torch.int64)

    def of_layer(self, layer: int) -> Tensor:
        """[parts, tokens, heads, width]."""
        pieces = [page.layers[layer][:, span] for page, span in self._slices]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)
