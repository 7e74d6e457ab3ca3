"""From a record to an example."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, datetime, time
from os.path import commonprefix
from typing import Any

from bytelatent.core.errors import UserError
from bytelatent.core.schema import RecordKind, RewardToken
from bytelatent.data.chat import ChatRenderer
from bytelatent.data.config import DataConfig
from bytelatent.data.examples import shapes
from bytelatent.data.examples.example import UNSCORED, Example
from bytelatent.data.examples.fields import Fields
from bytelatent.data.examples.numbers import expected_number
from bytelatent.data.examples.shapes import Chat, Dropped, Exchange, Text
from bytelatent.data.tokenizers import Tokenizer

_MARKERS_AS_TEXT = (
    "spell a special token, which stays text (for a chat's markers as tokens, give messages)"
)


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
    has_reward_function: bool = False
    """The user's own, which is given every field."""
    reward_token: RewardToken = "last"
    today: date = field(default_factory=date.today)
    """For the templates that print the date."""

    @property
    def settings(self) -> tuple[object, ...]:
        """All that an example depends on, other than its record."""
        keys = {"add_bos", "add_eos", "loss_on", "enable_thinking", "prompts_as_chat", "overlong"}
        tokenizer = self.tokenizer
        templates = {name: source for name, (source, _) in tokenizer.chat_templates.items()}
        prints_date = any("strftime_now" in source for source in templates.values())
        return (
            *(self.kind, self.longest, self.placeholder, self.right_mark, self.needs_number),
            *(tokenizer.fingerprint, tokenizer.end_ids, tokenizer.named_tokens, templates),
            self.config.model_dump_json(include=keys),
            *(self.canvas_length, self.has_reward_function, prints_date and self.today),
            self.kind == "outcomes" and (self.reward_token, tokenizer.pad_id),
        )

    def __call__(self, record: Mapping[str, Any]) -> tuple[Example, list[str]]:
        """With remarks on what of the record it lacks."""
        fields = Fields(record)
        remarks = fields.remarks
        example = self.whole(fields, remarks)
        if not example.is_scored.any():
            raise Dropped("have nothing to supervise")
        if not self.has_reward_function:
            fate = "only a reward function reads" if self.kind == "prompts" else "is not read"
            remarks += [f"have a field {name!r}, which {fate}" for name in fields.unread()]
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

    def whole(self, record: Mapping[str, Any], remarks: list[str]) -> Example:
        fields, as_chat = shapes.tidied(record), self.config.prompts_as_chat
        if self.kind == "demonstrations":
            exchange = _with_a_reply(shapes.demonstration(fields, as_chat))
            return Example.predicting(*self._tokens(exchange, remarks))
        if self.kind == "canvases":
            exchange = _with_a_reply(shapes.demonstration(fields, as_chat))
            return self._canvases(*self._tokens(exchange, remarks))
        if self.kind == "prompts":
            tokens = self._prompt_tokens(shapes.prompt(fields, as_chat), remarks)
            if self.needs_number:
                expected_number(fields)
            return _ending_in_a_score(tokens)
        if self.kind == "steps":
            problem, steps = shapes.judged_steps(fields, self.placeholder, self.right_mark)
            self._note_markers(remarks, problem, *(text for text, _ in steps))
            return self._steps(problem, steps)
        sides = [_with_a_reply(side) for side in shapes.pair(fields, as_chat)]
        chosen, rejected = (self._tokens(side, remarks) for side in sides)
        if chosen[0] == rejected[0]:
            raise Dropped("have two identical sides")
        if not (any(chosen[1][1:]) and any(rejected[1][1:])):
            raise Dropped("have a side without a reply")
        if self.kind == "pairs":
            return Example.predicting(*chosen).against(Example.predicting(*rejected))
        return self.outcome(sides[0]).against(self.outcome(sides[1]))

    def outcome(self, exchange: Exchange) -> Example:
        """As one side of a reward model's pair."""
        if self.reward_token == "terminator":
            return _ending_in_a_score(self._tokens(exchange, [])[0])
        if isinstance(exchange, Chat):
            tokens = self._renderer(exchange).whole_tokens()
        else:
            tokens, _ = self._tokens(exchange, [])
        # transformers reads the last token that is not padding, and EOS often serves as padding.
        while len(tokens) > 1 and tokens[-1] == self.tokenizer.pad_id:
            tokens.pop()
        return _ending_in_a_score(tokens)

    def _canvases(self, tokens: list[int], is_supervised: list[bool]) -> Example:
        """The response, filled up with EOS, is its own target."""
        start = [*is_supervised, True].index(True)
        if not all(is_supervised[start:]):
            raise Dropped("have a reply that the chat template prints around a tool's result")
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

    def _prompt_tokens(self, exchange: Exchange, remarks: list[str]) -> list[int]:
        if isinstance(exchange, Text):
            self._note_markers(remarks, exchange.prompt)
            return self._opening(exchange.prompt) or [self.tokenizer.eos_id]
        renderer = self._renderer(exchange)
        tokens = renderer.checked_prompt_tokens()
        remarks += _remarks_of(renderer)
        return tokens

    def _tokens(self, exchange: Exchange, remarks: list[str]) -> tuple[list[int], list[bool]]:
        """With whether each is supervised. The last one is."""
        if isinstance(exchange, Chat):
            turns = exchange.supervised_turns
            if self.config.loss_on == "last" or self.kind == "canvases":
                turns = turns[-1:]
            if exchange.turns[-1].role != "assistant":
                remarks.append("lose the turns after their last reply")
            renderer = self._renderer(exchange)
            result = renderer.tokens_supervised_in(turns)
            remarks += _remarks_of(renderer)
            return result
        self._note_markers(remarks, exchange.prompt, exchange.completion)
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

    def _note_markers(self, remarks: list[str], *texts: str) -> None:
        if any(map(self.tokenizer.special_pattern.search, texts)):
            remarks.append(_MARKERS_AS_TEXT)

    def _renderer(self, chat: Chat) -> ChatRenderer:
        return ChatRenderer(
            self.tokenizer,
            chat.messages,
            chat.tools,
            self.config.enable_thinking,
            chat.variables,
            datetime.combine(self.today, time()),
        )


def _remarks_of(renderer: ChatRenderer) -> list[str]:
    remarks = [f"lose {what} to the chat template" for what in renderer.losses]
    remarks += [
        f"have a turn with a key {key!r}, which is not read" for key in renderer.unread_keys
    ]
    remarks += [
        f"set {name!r} for the chat template, which does not use it"
        for name in renderer.unread_variables
    ]
    if renderer.has_markers_as_text:
        remarks.append(_MARKERS_AS_TEXT)
    return remarks


def _with_a_reply(exchange: Exchange) -> Exchange:
    """A terminator alone would teach the model to say nothing."""
    if isinstance(exchange, Text):
        is_empty = not exchange.completion.strip()
    else:
        replies = (exchange.turns[turn] for turn in exchange.supervised_turns)
        is_empty = any(not (reply.content.strip() or reply.calls) for reply in replies)
    if is_empty:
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
