"""The cache of a pass that reads nodes of the tree of prompts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from bytelatent.core.transfers import to_device
from bytelatent.models.caches.cache import Cache, Cached, Recurrence, without_plans
from bytelatent.models.caches.prefixes import KeyTable, Page, Prefix
from bytelatent.models.caches.row_states import RowStates, gather_states
from bytelatent.models.ops.kernels import Attend, FlexRanges, Scores, Sdpa, Varlen

# Under a mask, short nodes attend together until they have this many tokens. More would pay for
# too many scores that the mask then drops.
_QUERIES_IN_A_CALL = 128


class _Call(NamedTuple):
    """One call of an attention kernel."""

    queries: slice
    keys: Tensor
    """Their places in the table."""
    kernel: Attend


class _Group(NamedTuple):
    """Nodes that go through a recurrence as the rows of one batch."""

    nodes: list[Prefix]
    sources: Tensor
    """[rows, length]: where each token is in the pass. Filler is one place past its end."""


class PrefixCache(Cache):
    """The nodes' tokens are fed as one row. A node's parent has been read, or comes before it.

    Each attends to its own tokens and to those of its ancestors, and keeps what it computes.
    """

    def __init__(self, nodes: Sequence[Prefix], device: torch.device, by_ranges: bool) -> None:
        self._nodes, self._device, self._by_ranges = nodes, device, by_ranges
        *starts, tokens = accumulate([0, *(len(node.tokens) for node in nodes)])
        self.page = Page(tokens)
        for node, start in zip(nodes, starts, strict=True):
            node.page, node.place_in_page = self.page, start
        self._table = KeyTable(each for node in nodes for each in node.chain())
        self._calls: dict[int | None, list[_Call]] = {}  # by window
        self.is_new = all(node.chain()[0].page is self.page for node in nodes)
        """No key from an earlier pass is needed."""

    def attend(self, layer: int, window: int | None, scores: Scores) -> Cached:
        if window not in self._calls:
            lower = self._over_ranges if self._by_ranges else self._under_masks
            self._calls[window] = list(lower(window, scores))
        return _PrefixLayer(self, layer, window)

    def attend_to_table(self, window: int | None, query: Tensor, table: Tensor) -> Tensor:
        outputs = []
        for queries, keys, kernel in self._calls[window]:
            parts = table.index_select(1, keys)
            outputs.append(kernel(query[:, queries], parts[:1], parts[-1:]))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    def table_of(self, layer: int) -> Tensor:
        return self._table.of_layer(layer)

    def _over_ranges(self, window: int | None, scores: Scores) -> Iterator[_Call]:
        """These kernels want a query's keys side by side, so each node gets a copy of its own."""
        nodes, device = self._nodes, self._device
        keys = self._table.places(each for node in nodes for each in node.chain())
        query_counts = torch.tensor([0, *(len(node.tokens) for node in nodes)])
        key_counts = torch.tensor([0, *(node.stop for node in nodes)])
        query_starts, key_starts = query_counts.cumsum(0), key_counts.cumsum(0)

        kernel: Attend
        if scores.are_plain:
            places = (query_starts, key_starts, key_counts[1:])
            on_device = [to_device(each.int(), device) for each in places]
            most_queries, most_keys = int(query_counts.max()), int(key_counts.max())
            kernel = Varlen(
                on_device[0],
                on_device[1],
                on_device[2],
                most_queries,
                most_keys,
                scores.scale,
                is_causal=True,
                window=window,
            )
        else:
            first = key_starts[:-1].repeat_interleave(query_counts[1:])  # [queries]
            own = first + _positions(nodes)
            if window is not None:
                first = first.maximum(own - window + 1)
            kernel = FlexRanges.along_one_row(first, own, len(keys), scores, device)
        yield _Call(slice(None), to_device(keys, device), kernel)

    def _under_masks(self, window: int | None, scores: Scores) -> Iterator[_Call]:
        block: list[Prefix] = []
        for node in self._nodes:
            stop = node.place_in_page + len(node.tokens)
            if block and stop - block[0].place_in_page > _QUERIES_IN_A_CALL:
                yield self._under_a_mask(block, window, scores)
                block = []
            block.append(node)
        yield self._under_a_mask(block, window, scores)

    def _under_a_mask(self, block: list[Prefix], window: int | None, scores: Scores) -> _Call:
        chains = [node.chain() for node in block]
        seen = list(dict.fromkeys(each for chain in chains for each in chain))
        queries = slice(block[0].place_in_page, block[-1].place_in_page + len(block[-1].tokens))
        keys = to_device(self._table.places(seen), self._device)
        if len(seen) == 1 and scores.are_plain and len(keys) <= (window or len(keys)):
            return _Call(queries, keys, without_plans(Sdpa(None, scores), self._device))

        is_related = torch.tensor([[each in chain for each in seen] for chain in map(set, chains)])
        allowed = is_related[_owners(block)][:, _owners(seen)]  # [queries, keys]
        distance = _positions(block).int()[:, None] - _positions(seen).int()
        allowed &= distance >= 0
        if window is not None:
            allowed &= distance < window
        allowed, distance = (to_device(x[None, None], self._device) for x in (allowed, distance))
        kernel = Sdpa.under(allowed, distance, scores)
        return _Call(queries, keys, without_plans(kernel, self._device))

    def carry_state(self, layer: int, run: Recurrence, *inputs: Tensor) -> Tensor:
        with_filler = [torch.cat([x[0], torch.zeros_like(x[0, :1])]) for x in inputs]
        output = None
        for nodes, sources in self._groups:
            parents = [node.parent.states[layer] for node in nodes if node.parent is not None]
            before = gather_states(parents) if parents else RowStates([None], len(nodes))
            rows, after = before.carry(run, [x[sources] for x in with_filler])
            for row, node in enumerate(nodes):
                node.states[layer] = (after, row)
            if output is None:
                output = rows.new_empty(self.page.tokens + 1, *rows.shape[2:])
            output[sources] = rows
        assert output is not None
        return output[None, :-1]

    @cached_property
    def _groups(self) -> list[_Group]:
        """Parents come before their children. Filler may only precede a text's first token, where
        the state is forgotten, so other nodes go together only if they are equally long."""
        groups: dict[tuple[int, int], list[Prefix]] = defaultdict(list)
        for node in self._nodes:
            groups[len(node.chain()), len(node.tokens) if node.parent else 0].append(node)
        return [self._group_of(groups[key]) for key in sorted(groups)]

    def _group_of(self, nodes: list[Prefix]) -> _Group:
        starts = torch.tensor([node.place_in_page for node in nodes])[:, None]
        lengths = torch.tensor([len(node.tokens) for node in nodes])[:, None]
        # The nodes end together, and filler comes before the shorter ones.
        sources = starts + lengths + torch.arange(-int(lengths.max()), 0)
        sources = sources.where(sources >= starts, self.page.tokens)
        return _Group(nodes, to_device(sources, self._device))


@dataclass(frozen=True)
class _PrefixLayer(Cached):
    cache: PrefixCache
    layer: int
    window: int | None

    def __call__(self, query: Tensor, *parts: Tensor) -> Tensor:
        self.cache.page.layers[self.layer] = torch.cat(parts)
        return self.cache.attend_to_table(self.window, query, self.cache.table_of(self.layer))

    @property
    def is_new(self) -> bool:
        return self.cache.is_new

    def store_only(self, *parts: Tensor) -> Attend:
        self.cache.page.layers[self.layer] = torch.cat(parts)

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            # With no earlier node in it, the table has the pass's tokens as they are fed.
            return self.cache.attend_to_table(self.window, query, torch.cat([key, value]))

        return attend


def _positions(nodes: Sequence[Prefix]) -> Tensor:
    return torch.tensor([place for node in nodes for place in range(node.start, node.stop)])


def _owners(nodes: Sequence[Prefix]) -> Tensor:
    """For each of their tokens, the number of its node."""
    return torch.repeat_interleave(torch.tensor([len(node.tokens) for node in nodes]))
