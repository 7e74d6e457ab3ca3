"""A chat that remembers its turns."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from bytelatent.core.seeds import derive_seed
from bytelatent.data.chat import Message
from bytelatent.generation.config import Sampling
from bytelatent.generation.text_model import OnDraft, TextModel


@dataclass
class Conversation:
    """`LanguageModel.chat` makes one."""

    model: TextModel = field(repr=False)
    sampling: Sampling = field(repr=False)
    seed: int = field(repr=False)
    system: str | None = None
    history_turns: int | None = None
    """Earlier exchanges that the model sees. Those that do not fit its context go as well."""
    messages: list[Message] = field(default_factory=list)
    """All of the user's and the assistant's."""

    def __post_init__(self) -> None:
        self._memory = self.model.new_memory()  # So a turn reads only what is new.
        self._weights = self._state_of_weights()

    def say(self, text: str) -> str:
        """Returns the reply."""
        return "".join(self.stream(text))

    def stream(self, text: str, on_draft: OnDraft = None) -> Iterator[str]:
        """Yields the reply in pieces. The exchange is remembered once it is whole."""
        question, reply = {"role": "user", "content": text}, ""
        seed = derive_seed(self.seed, "turn", len(self.messages))
        prompt = self._prompt(question)
        if self._weights != self._state_of_weights():
            self.__post_init__()
        for piece in self.model.stream(prompt, self.sampling, seed, on_draft, self._memory):
            reply += piece
            yield piece
        self.messages += [question, {"role": "assistant", "content": reply}]

    def _state_of_weights(self) -> list[tuple[int, int]]:
        """It changes when a weight is replaced or written to, which makes the memory stale."""
        weights = self.model.decoder.parameters()
        return [(id(each), 0 if each.is_inference() else each._version) for each in weights]

    def _prompt(self, question: Message) -> list[Message]:
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        past, room = self.messages, self.model.room_for_prompt(self.sampling)
        if self.history_turns is not None:
            past = past[max(0, len(past) - 2 * self.history_turns) :]
        while past and len(self.model.encode_context([*opening, *past, question])) > room:
            past = past[2:]
        return [*opening, *past, question]
