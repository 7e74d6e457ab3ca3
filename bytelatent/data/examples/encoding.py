"""From a record to an example."""

from dataclasses import dataclass
from os.path import commonprefix

from bytelatent.core.errors import UserError
from bytelatent.core.schema import RecordKind
from bytelatent.data.chat import ChatRenderer
from bytelatent.data.config import DataConfig
from bytelatent.data.examples import shapes
from bytelatent.data.examples.example import UNSCORED, Example
from bytelatent.data.examples.shapes import Chat, Exchange, Fields, Text
from bytelatent.data.tokenizers import Tokenizer


class Dropped(Exception):
    """A sound record that gives nothing to learn from. It is counted under this reason."""


@dataclass(frozen=True)
class Encoder:
    kind: RecordKind
    tokenizer: Tokenizer
    config: DataConfig
    longest: int
    placeholder: str = ""
    right_mark: str = ""

    @property
    def settings(self) -> tuple[object, ...]:
        """All that an example depends on, other than its record."""
        keys = {"add_bos", "add_eos", "loss_on", "enable_thinking", "prompts_as_chat", "overlong"}
        return (
            *(self.kind, self.longest, self.placeholder, self.right_mark),
            *(self.tokenizer.fingerprint, self.tokenizer.chat_template),
            self.config.model_dump_json(include=keys),
        )

    def __call__(self, record: Fields) -> tuple[Example, bool]:
        """Also says whether the example was cut short."""
        example = self.whole(record)
        if not example.is_scored.any():
            raise Dropped("have nothing to supervise")
        if len(example) <= self.longest:
            return example, False
        if self.config.overlong == "drop" or self.kind not in ("demonstrations", "steps"):
            raise Dropped(f"are longer than {self.longest} tokens")
        cells = example.cells[: self.longest]
        if not len(example := Example.of(cells["token"].tolist(), cells["target"].tolist())):
            raise Dropped(f"have no label within {self.longest} tokens")
        return example, True

    def whole(self, record: Fields) -> Example:
        fields, as_chat = shapes.tidied(record), self.config.prompts_as_chat
        if self.kind == "demonstrations":
            return Example.predicting(*self._tokens(shapes.demonstration(fields, as_chat)))
        if self.kind == "prompts":
            return _ending_in_a_score(self._prompt_tokens(shapes.prompt(fields, as_chat)))
        if self.kind == "steps":
            return self._steps(*shapes.judged_steps(fields, self.placeholder, self.right_mark))
        chosen, rejected = (self._tokens(side) for side in shapes.pair(fields, as_chat))
        if chosen[0] == rejected[0]:
            raise Dropped("have two identical sides")
        if not (any(chosen[1][1:]) and any(rejected[1][1:])):
            raise Dropped("have a side without a reply")
        if self.kind == "pairs":
            return Example.predicting(*chosen).against(Example.predicting(*rejected))
        return _ending_in_a_score(chosen[0]).against(_ending_in_a_score(rejected[0]))

    def outcome(self, exchange: Exchange) -> Example:
        """As one side of a reward model's pair."""
        return _ending_in_a_score(self._tokens(exchange)[0])

    def _steps(self, problem: str, steps: list[tuple[str, bool]]) -> Example:
        tokens, mark = self._opening(problem), self.tokenizer.encode(self.placeholder)
        targets = [UNSCORED] * len(tokens)
        for text, is_right in steps:
            tokens += (added := self.tokenizer.encode(text) + mark)
            targets += [*[UNSCORED] * (len(added) - 1), int(not is_right)]
        return Example.of(tokens, targets)

    def _prompt_tokens(self, exchange: Exchange) -> list[int]:
        if isinstance(exchange, Text):
            return self._opening(exchange.prompt) or [self.tokenizer.eos_id]
        return self._renderer(exchange).prompt_tokens()

    def _tokens(self, exchange: Exchange) -> tuple[list[int], list[bool]]:
        """With whether each is supervised. The last one is."""
        if isinstance(exchange, Chat):
            turns = [n for n, each in enumerate(exchange.messages) if each["role"] == "assistant"]
            turns = [n for n in turns if n >= exchange.first_reply]
            turns = turns[-1:] if self.config.loss_on == "last" else turns
            return self._renderer(exchange).tokens_supervised_in(turns)
        prompt = self._opening(exchange.prompt)
        if exchange.is_bare:
            tokens = prompt + self.tokenizer.encode(exchange.completion)
        else:
            tokens = self._opening(exchange.prompt + exchange.completion)
            tokens += [self.tokenizer.eos_id] * self.config.add_eos
        start = len(commonprefix([prompt, tokens]))
        return tokens, [place >= start for place in range(len(tokens))]

    def _opening(self, text: str) -> list[int]:
        return self.tokenizer.encode_document(text, self.config.add_bos, add_eos=False)

    def _renderer(self, chat: Chat) -> ChatRenderer:
        return ChatRenderer(self.tokenizer, chat.messages, chat.tools, self.config.enable_thinking)


def _ending_in_a_score(tokens: list[int]) -> Example:
    return Example.of(tokens, [*[UNSCORED] * (len(tokens) - 1), 0][: len(tokens)])


def reward_ids(tokenizer: Tokenizer, spellings: tuple[str, str]) -> list[int]:
    ids = [tokenizer.encode(spelling) for spelling in spellings]
    if any(len(each) != 1 for each in ids) or ids[0] == ids[1]:
        raise UserError(
            f"objective.reward_tokens={list(spellings)} must be two different tokens of the "
            f"tokenizer, but they give {ids}. Choose others."
        )
    return [each[0] for each in ids]
