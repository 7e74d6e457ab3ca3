"""From a record to an example."""

from dataclasses import dataclass
from os.path import commonprefix

from bytelatent.core.errors import UserError
from bytelatent.core.schema import RecordKind
from bytelatent.data.chat import ChatRenderer
from bytelatent.data.config import DataConfig
from bytelatent.data.examples import shapes
from bytelatent.data.examples.example import UNSCORED, Example
from bytelatent.data.examples.numbers import expected_number
from bytelatent.data.examples.shapes import Chat, Dropped, Exchange, Fields, Text
from bytelatent.data.tokenizers import Tokenizer


@dataclass(frozen=True)
class Encoder:
    kind: RecordKind
    tokenizer: Tokenizer
    config: DataConfig
    longest: int
    placeholder: str = ""
    right_mark: str = ""
    needs_number: bool = False
    canvas_length: int = 0

    @property
    def settings(self) -> tuple[object, ...]:
        """All that an example depends on, other than its record."""
        keys = {"add_bos", "add_eos", "loss_on", "enable_thinking", "prompts_as_chat", "overlong"}
        return (
            *(self.kind, self.longest, self.placeholder, self.right_mark, self.needs_number),
            *(self.tokenizer.fingerprint, self.tokenizer.end_ids, self.tokenizer.chat_template),
            self.config.model_dump_json(include=keys),
            self.canvas_length,
        )

    def __call__(self, record: Fields) -> tuple[Example, list[str]]:
        """With remarks on what of the record it lacks."""
        fields, remarks = shapes.tidied(record), list[str]()
        example = self.whole(fields, remarks)
        if not example.is_scored.any():
            raise Dropped("have nothing to supervise")
        if self.kind != "prompts":  # whose reward functions get every field
            remarks += [
                f"have a field {name!r}, which is not read"
                for name in sorted(fields.keys() - shapes.READ)
            ]
        if len(example) <= self.longest:
            return example, remarks
        if self.kind == "canvases":
            return self._cut_to_canvases(example, remarks)
        if self.config.overlong == "drop" or self.kind not in ("demonstrations", "steps"):
            raise Dropped(f"are longer than {self.longest} tokens")
        cells = example.cells[: self.longest]
        if not len(example := Example.of(cells["token"].tolist(), cells["target"].tolist())):
            raise Dropped(f"have no label within {self.longest} tokens")
        return example, [*remarks, f"are cut to {self.longest} tokens"]

    def whole(self, fields: Fields, remarks: list[str]) -> Example:
        as_chat = self.config.prompts_as_chat
        if self.kind == "demonstrations":
            exchange = _with_a_reply(shapes.demonstration(fields, as_chat))
            return Example.predicting(*self._tokens(exchange, remarks))
        if self.kind == "canvases":
            exchange = _with_a_reply(shapes.demonstration(fields, as_chat))
            return self._canvases(*self._tokens(exchange, remarks))
        if self.kind == "prompts":
            tokens = self._prompt_tokens(shapes.prompt(fields, as_chat))
            if self.needs_number:
                expected_number(fields)
            return _ending_in_a_score(tokens)
        if self.kind == "steps":
            return self._steps(*shapes.judged_steps(fields, self.placeholder, self.right_mark))
        chosen, rejected = (
            self._tokens(_with_a_reply(side), remarks) for side in shapes.pair(fields, as_chat)
        )
        if chosen[0] == rejected[0]:
            raise Dropped("have two identical sides")
        if not (any(chosen[1][1:]) and any(rejected[1][1:])):
            raise Dropped("have a side without a reply")
        if self.kind == "pairs":
            return Example.predicting(*chosen).against(Example.predicting(*rejected))
        return _ending_in_a_score(chosen[0]).against(_ending_in_a_score(rejected[0]))

    def outcome(self, exchange: Exchange) -> Example:
        """As one side of a reward model's pair."""
        return _ending_in_a_score(self._tokens(exchange, [])[0])

    def _canvases(self, tokens: list[int], is_supervised: list[bool]) -> Example:
        """The response, filled up with EOS, is its own target."""
        start = [*is_supervised, True].index(True)
        prompt, response = tokens[:start] or [self.tokenizer.eos_id], tokens[start:]
        response += [self.tokenizer.eos_id] * (-len(response) % self.canvas_length)
        return Example.of(prompt + response, [UNSCORED] * len(prompt) + response)

    def _cut_to_canvases(self, example: Example, remarks: list[str]) -> tuple[Example, list[str]]:
        size, start = self.canvas_length, int(example.is_scored.argmax())
        room = f"data.seq_len={self.longest}"
        if (canvases := (self.longest - start) // size) < 1:
            raise Dropped(f"have a prompt that leaves no canvas of {size} tokens within {room}")
        misfit = f"have a response whose canvases of {size} tokens do not fit {room}"
        if self.config.overlong == "drop":
            raise Dropped(misfit)
        cut = Example(example.cells[: start + canvases * size])
        return cut, [*remarks, f"{misfit}, and lose the last ones"]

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

    def _tokens(self, exchange: Exchange, remarks: list[str]) -> tuple[list[int], list[bool]]:
        """With whether each is supervised. The last one is."""
        if isinstance(exchange, Chat):
            turns = [n for n, each in enumerate(exchange.messages) if each["role"] == "assistant"]
            turns = [n for n in turns if n >= exchange.first_reply]
            turns = [n for n in turns if exchange.messages[n].get("weight") != 0]  # OpenAI's mark
            if self.config.loss_on == "last" or self.kind == "canvases":
                turns = turns[-1:]
            result = (renderer := self._renderer(exchange)).tokens_supervised_in(turns)
            remarks += ["lose some of a reply to the chat template"] * renderer.loses_text
            return result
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


def _with_a_reply(exchange: Exchange) -> Exchange:
    """A terminator alone would teach the model to say nothing."""
    if isinstance(exchange, Text):
        replies: list[object] = [exchange.completion.strip()]
    else:
        turns = (
            each
            for each in exchange.messages[exchange.first_reply :]
            if each["role"] == "assistant"
        )
        replies = [each["content"].strip() or each.get("tool_calls") for each in turns]
    if not all(replies):
        raise Dropped("have an empty reply")
    return exchange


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
