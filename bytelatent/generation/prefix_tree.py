"""Finds what prompts share, with each other and with texts that were generated before."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from os.path import commonprefix

from bytelatent.models.caches.prefixes import Page, Prefix


class PrefixMemory:
    """Finished rows, for prompts that go on from them. It holds for one set of weights."""

    def __init__(self, room: int) -> None:
        self.room = room
        """Most tokens that it keeps. A row that does not fit is computed again if it is needed."""
        self._children: dict[Prefix | None, dict[Prefix, None]] = defaultdict(dict)
        self._pages: set[Page] = set()
        self._used = 0

    def keep(self, text: Prefix) -> None:
        for node in text.chain():
            assert node.page is not None
            if node.page not in self._pages:
                if self._used + node.page.tokens > self.room:
                    return
                self._pages.add(node.page)
                self._used += node.page.tokens
            self._children[node.parent][node] = None

    def keep_only_prefixes_of(self, prompts: Sequence[list[int]]) -> list[Prefix | None]:
        """For each prompt, the longest text that it goes on from. All others are forgotten."""
        found = [self._longest_opening(prompt) for prompt in prompts]
        self._children, self._pages, self._used = defaultdict(dict), set(), 0
        for node in filter(None, found):
            self.keep(node)
        # A recurrent state is as large as many tokens' keys, and each turn of a chat leaves two.
        ancestors = {each for node in filter(None, found) for each in node.chain()} - set(found)
        for node in ancestors:
            node.drop_states()
        return found

    def _longest_opening(self, prompt: list[int]) -> Prefix | None:
        longest, candidates = None, list(self._children[None])
        while candidates:
            node = candidates.pop()
            # At least one token must be left to read, for the logits that follow the prompt.
            if node.stop < len(prompt) and prompt[node.start : node.stop] == node.tokens:
                candidates += self._children[node]
                if node.can_be_continued and (longest is None or node.stop > longest.stop):
                    longest = node
        return longest


def grow_tree(
    prompts: Sequence[list[int]],
    openings: Sequence[Prefix | None],
    fewest_tokens: int = 1,
    first_fork: int = 0,
) -> list[tuple[int, Prefix]]:
    """Each prompt's number and its last node, with those that share most next to each other.

    A prompt goes on from its node in `openings`. What different prompts share becomes a node if it
    has `fewest_tokens` or more, and reaches at least to position `first_fork`.
    """
    by_opening: dict[Prefix | None, list[int]] = defaultdict(list)
    for number in sorted(range(len(prompts)), key=prompts.__getitem__):
        by_opening[openings[number]].append(number)

    leaves, pending = [], list(by_opening.items())[::-1]
    while pending:
        parent, numbers = pending.pop()
        start = 0 if parent is None else parent.stop
        # They are sorted, so all share what the first and the last do.
        first = prompts[numbers[0]]
        stop = len(commonprefix([first, prompts[numbers[-1]]]))
        node = Prefix(parent, first[start:stop])

        ended = [number for number in numbers if len(prompts[number]) == stop]
        node.ends_a_prompt = bool(ended)
        leaves += [(number, node) for number in ended]

        if stop - start >= fewest_tokens and stop >= first_fork:
            parent = node
        branches = groupby(numbers[len(ended) :], key=lambda number: prompts[number][stop])
        pending += [(parent, list(branch)) for _, branch in branches][::-1]
    return leaves
