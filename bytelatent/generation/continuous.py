"""Continuous batching: a row that has finished gives its place to one that waits.

From Orca (https://www.usenix.org/conference/osdi22/presentation/yu).
"""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from bytelatent.core.transfers import to_device
from bytelatent.generation.prefix_tree import PrefixMemory, grow_tree
from bytelatent.generation.rows import Row
from bytelatent.models.caches.masked_rows import MaskedRows, can_share_a_trunk
from bytelatent.models.caches.prefix_cache import PrefixCache
from bytelatent.models.caches.prefixes import Prefix
from bytelatent.models.caches.ranged_rows import RangedRows
from bytelatent.models.caches.row_cache import RowCache
from bytelatent.models.caches.slot_cache import reads_ranges
from bytelatent.models.decoder import Decoder
from bytelatent.models.head import VocabularyHead

# A pass over prompts is at full speed with so many tokens, and more would only take memory.
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 1024, 4096
_MOST_CPU_ROWS = 512
# A trunk costs a second attention in each layer, which pays if it spares reading so many keys.
_KEYS_WORTH_A_TRUNK = 1024
# A recurrence runs once for each length of node, which a shorter shared one does not make up for.
_FEWEST_RECURRENT_TOKENS = 8
# What follows a shared node needs a mask, so one that is so much shorter than the prompts, as a BOS
# is, costs more than it saves.
_PROMPT_PER_NODE = 64


class ContinuousBatch:
    """The rows that are running, their cache, and the rows that wait for a place in it."""

    def __init__(
        self,
        model: Decoder,
        rows: Sequence[Row],
        openings: Sequence[Prefix | None],
        max_tokens: int,
        memory: PrefixMemory | None,
    ) -> None:
        """Each row's prompt goes on from its node in `openings`, which has been read."""
        self._model, self._memory, config = model, memory, model.config
        # LongRoPE would rotate a short node as a short text, even within a long one.
        short = config.short_context or 0
        fewest = _FEWEST_RECURRENT_TOKENS if config.recurrent_mixers else 1
        leaves = grow_tree(
            [row.prompt for row in rows],
            openings,
            fewest_tokens=max(fewest, min(len(row.prompt) for row in rows) // _PROMPT_PER_NODE),
            first_fork=short + 1 if len(rows[0].prompt) > short else 0,
        )
        # Nothing else refers to a node, so it is freed once its last row has got a place.
        self._waiting = deque((rows[number], node) for number, node in leaves)
        self._prompts: dict[Row, Prefix] = {}  # Of the running rows, if there is a memory.
        self._by_ranges = reads_ranges(config, model.device)
        self._places, self._cache = self._new_cache(max_tokens)
        self.rows: list[Row] = []
        """By place."""
        self.logits = torch.empty(0)
        """[rows and any filler, vocabulary], for each one's next token."""

    def _new_cache(self, max_tokens: int) -> tuple[int, RowCache]:
        device, trunk = self._model.device, None
        if not self._by_ranges and can_share_a_trunk(self._model.config, device):
            trunk = _trunk_of([node for _, node in self._waiting])
        shared = 0 if trunk is None else trunk.stop
        capacity = max(node.stop + row.left for row, node in self._waiting) - shared
        places = (max_tokens - shared) // capacity
        if self._model.config.recurrent_mixers:  # A trunk spares no row a state of its own.
            places = max_tokens // (shared + capacity)
        places = max(1, min(places, len(self._waiting)))
        if self._by_ranges:
            return places, RangedRows(places, capacity, device)
        places = min(places, _MOST_CPU_ROWS)
        return places, MaskedRows(places, capacity, device, trunk)

    def feed(self, tokens: Tensor) -> None:
        """Takes the next token of each row and any filler."""
        # Only a row that has finished goes past the context's end, and nothing reads its logits.
        positions = self._cache.advance().clamp(max=self._model.config.context_length - 1)
        positions = to_device(positions, tokens.device)
        logits = self._model(tokens[:, None], positions, VocabularyHead.logits, cache=self._cache)
        self.logits = logits[:, 0]

    def refill(self) -> None:
        """Drops the rows that have finished, and gives their places to waiting ones."""
        for place, row in enumerate(self.rows):
            if self._memory is not None and not row.left:
                self._memory.keep(self._cache.as_prefix(place, self._prompts.pop(row), row.tokens))

        free = [place for place, row in enumerate(self.rows) if not row.left]
        free += range(len(self.rows), self._places)
        while free and self._waiting:
            arrivals = self._read_next_prompts(most=len(free))
            self._admit(dict(zip(free, arrivals, strict=False)))
            free = free[len(arrivals) :]
        if not all(row.left for row in self.rows):
            self._close_gaps()

    def _read_next_prompts(self, most: int) -> list[tuple[Row, Prefix]]:
        """Takes as many waiting rows as one pass can read the prompts of, and at least one."""
        room = _CPU_PASS_TOKENS if self._model.device.type == "cpu" else _GPU_PASS_TOKENS
        arrivals: list[tuple[Row, Prefix]] = []
        unread: dict[Prefix, None] = {}
        while self._waiting and len(arrivals) < most:
            chain = self._waiting[0][1].chain()
            new = [node for node in chain if node.page is None and node not in unread]
            room -= sum(len(node.tokens) for node in new)
            if arrivals and new and room < 0:
                break
            unread.update(dict.fromkeys(new))
            arrivals.append(self._waiting.popleft())
        if unread:
            _read(self._model, list(unread), self._by_ranges)
        return arrivals

    def _admit(self, arrivals: dict[int, tuple[Row, Prefix]]) -> None:
        places = range(max(len(self.rows), max(arrivals) + 1))
        self._arrange([arrivals[place][1] if place in arrivals else place for place in places])
        self.rows = [
            arrivals[place][0] if place in arrivals else self.rows[place] for place in places
        ]
        if self._memory is not None:
            self._prompts.update(arrivals.values())

    def _close_gaps(self) -> None:
        """The last rows move up, so that a step need not compute the places between."""
        going = [place for place, row in enumerate(self.rows) if row.left]
        sources = [place if self.rows[place].left else going.pop() for place in range(len(going))]
        self.rows = [self.rows[source] for source in sources]
        if sources:
            self._arrange(sources)

    def _arrange(self, sources: Sequence[int | Prefix]) -> None:
        self._cache.arrange(sources)
        logits = [self.logits[x] if isinstance(x, int) else x.logits for x in sources]
        logits += logits[:1] * (self._cache.rows_in_a_step - len(sources))
        self.logits = torch.stack([each for each in logits if each is not None])


def _trunk_of(prompts: Sequence[Prefix]) -> Prefix | None:
    """The last node that all prompts have, if it is worth attending to by itself."""
    trunk = None
    for nodes in zip(*(prompt.chain() for prompt in dict.fromkeys(prompts)), strict=False):
        if any(node is not nodes[0] for node in nodes):
            break
        trunk = nodes[0]
    return trunk if trunk and trunk.stop * (len(prompts) - 1) >= _KEYS_WORTH_A_TRUNK else None


def _read(model: Decoder, nodes: Sequence[Prefix], by_ranges: bool) -> None:
    """One pass, after which the nodes have their keys, their states and any logits."""
    cache = PrefixCache(nodes, model.device, by_ranges)
    tokens = [token for node in nodes for token in node.tokens]
    positions = [position for node in nodes for position in range(node.start, node.stop)]
    asking = [node for node in nodes if node.ends_a_prompt]
    ends = torch.tensor([node.place_in_page + len(node.tokens) - 1 for node in asking])

    def last_logits(head: VocabularyHead, hidden: Tensor) -> Tensor:
        return head.logits(hidden[0, to_device(ends, hidden.device)])

    inputs = to_device(torch.tensor([[tokens], [positions]]), model.device)
    logits = model(inputs[0], inputs[1], last_logits, cache=cache)
    for node, row in zip(asking, logits, strict=True):
        node.logits = row
