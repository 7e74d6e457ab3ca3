"""The cache of rows that come and go, and that each take one token in a step."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from bytelatent.core.transfers import to_device
from bytelatent.models.caches.cache import Cache, Recurrence
from bytelatent.models.caches.prefixes import KeyTable, Page, Prefix
from bytelatent.models.caches.row_states import RowStates, gather_states


class RowCache(Cache):
    """It has so many places, each with slots for so many tokens, and is allocated once.

    The rows are in the first places. Their lengths are kept on the host, so it asks a GPU nothing.
    A subclass lays the slots out for its attention kernels.
    """

    def __init__(
        self, places: int, capacity: int, device: torch.device, trunk: Prefix | None = None
    ) -> None:
        """All rows begin with the `trunk`, whose tokens then take none of their slots."""
        self._places, self._capacity, self._device = places, capacity, device
        self._first_position = 0 if trunk is None else trunk.stop
        self.lengths: list[int] = []
        """Of each row's text so far, with the trunk."""
        self._stored: dict[int, Tensor] = {}  # layer -> [parts, places, capacity, heads, width]
        self._widths: dict[int, int] = {}  # layer -> its width before any padding
        self._states: dict[int, RowStates] = {}
        self._newest = torch.empty(0)  # [rows in a step]: each one's newest slot within its place

    def arrange(self, sources: Sequence[int | Prefix]) -> None:
        """Each place is to hold the row of an old place, or a new row that goes on from a node."""
        moved = {
            place: source
            for place, source in enumerate(sources)
            if isinstance(source, int) and source != place
        }
        added = {place: each for place, each in enumerate(sources) if isinstance(each, Prefix)}
        if moved:
            self._move(moved)
        if added:
            self._add(added)
        self.lengths = [self.lengths[x] if isinstance(x, int) else x.stop for x in sources]

        filler = [sources[0]] * (self.rows_in_a_step - len(sources))
        with_filler = [*sources, *filler]
        layers = next(iter(added.values())).states if added else self._states
        self._states = {
            layer: gather_states(
                [
                    (self._states[layer], each) if isinstance(each, int) else each.states[layer]
                    for each in with_filler
                ]
            )
            for layer in layers
        }

    @property
    def rows_in_a_step(self) -> int:
        """Any beyond the real rows are filler, which uses free places."""
        return len(self.lengths)

    def advance(self) -> Tensor:
        """Call it before each step. Returns the new tokens' positions [rows, 1], on the host."""
        filler = [self._first_position] * (self.rows_in_a_step - len(self.lengths))
        positions = torch.tensor(self.lengths + filler)
        self.lengths = [length + 1 for length in self.lengths]
        # A row that has finished may be fed for some more steps, and stays within its own place.
        self._newest = (positions - self._first_position).clamp(max=self._capacity - 1)
        self._begin_step()
        return positions[:, None]

    def carry_state(self, layer: int, run: Recurrence, *inputs: Tensor) -> Tensor:
        output, self._states[layer] = self._states[layer].carry(run, inputs)
        return output

    def as_prefix(self, place: int, prompt: Prefix, new_tokens: Sequence[int]) -> Prefix:
        """A node for what a row has been fed since its `prompt`, or for as much as is right."""
        fed = self.lengths[place] - prompt.stop
        if fed > len(new_tokens):  # It ran past its end, which may have overwritten its last slot.
            fed = 0 if self._states else len(new_tokens) - 1  # A state cannot be wound back.
        if fed == 0:
            return prompt
        node = Prefix(prompt, new_tokens[:fed])
        slots = slice(node.start - self._first_position, node.stop - self._first_position)
        node.page = Page(fed)
        for layer, stored in self._stored.items():
            node.page.layers[layer] = stored[:, place, slots, :, : self._widths[layer]].clone()
        for layer, states in self._states.items():
            node.states[layer] = (RowStates([states.of_row(place)], 1), 0)
        return node

    def _move(self, sources: dict[int, int]) -> None:
        longest = max(self.lengths[source] for source in sources.values()) - self._first_position
        targets, origins = to_device(torch.tensor(list(sources.items())), self._device).unbind(1)
        for stored in self._stored.values():
            stored[:, targets, :longest] = stored[:, origins, :longest]

    def _add(self, prompts: dict[int, Prefix]) -> None:
        chains = [prompt.chain(after=self._first_position) for prompt in prompts.values()]
        nodes = [node for chain in chains for node in chain]
        if not self._stored:
            page = next(iter(prompts.values())).page
            assert page is not None
            self._widths = {layer: parts.shape[-1] for layer, parts in page.layers.items()}
            self._stored = {layer: self._allocate(parts) for layer, parts in page.layers.items()}
        if not nodes:
            return
        table = KeyTable(nodes)
        counts = torch.tensor([each.stop - self._first_position for each in prompts.values()])
        places = torch.tensor(list(prompts)).repeat_interleave(counts)  # [tokens]
        slots = torch.cat([torch.arange(count) for count in counts.tolist()])
        indices = to_device(torch.stack([table.places(nodes), places, slots]), self._device)
        for layer, stored in self._stored.items():
            parts = table.of_layer(layer).index_select(1, indices[0])
            stored[..., : self._widths[layer]][:, indices[1], indices[2]] = parts

    @abstractmethod
    def _allocate(self, like: Tensor) -> Tensor:
        """For keys like these: zeros, since kernels weigh unused slots by 0 and none may be NaN."""

    @abstractmethod
    def _begin_step(self) -> None: ...
