"""lm-eval's questions through a model's chat template.

lm-eval takes the template's output as a string, and hands it back later as a request's context.
"""

import logging
from collections.abc import Sequence

from bytelatent.core.errors import UserError
from bytelatent.data.chat import ChatRenderer, Message, Refusal
from bytelatent.data.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

# Unicode keeps these two for a program's own use. The first goes into whatever looks like a special
# token in a document, so that it stays text. The second marks where an unfinished reply ends.
_BREAK, _END = "\ufdd0", "\ufdd1"


def check_has_template(tokenizer: Tokenizer) -> None:
    if tokenizer.chat_template is None:
        raise UserError(
            "eval.harness.apply_chat_template is set, but the tokenizer has no chat template. "
            "Leave it out, or in training, set data.chat_template to plain or to a Jinja file."
        )


class ChatPrompts:
    def __init__(self, tokenizer: Tokenizer, add_bos: bool, thinking: bool | None) -> None:
        check_has_template(tokenizer)
        self._tokenizer, self._add_bos, self._thinking = tokenizer, add_bos, thinking
        self._has_warned = False

    def render(self, history: Sequence[Message], add_generation_prompt: bool = True) -> str:
        """Without `add_generation_prompt`, the model is to go on with the last message."""
        messages = [{**each, "content": self.as_text(each["content"])} for each in history]
        if add_generation_prompt:
            return self._render(messages)
        # The space shows whether the template trims a message, as in transformers.
        messages[-1]["content"] += f"{_END} "
        text, found, rest = self._render(messages).rpartition(_END)
        if not found:
            raise Refusal("The chat template leaves out the reply that the task begins.")
        return text if rest.startswith(" ") else text.rstrip()

    def as_text(self, content: str) -> str:
        """Such that `encode` finds no special token in it."""
        for spelling in self._tokenizer.specials.values():
            content = content.replace(spelling, spelling[0] + _BREAK + spelling[1:])
        return content

    def encode(self, text: str) -> list[int]:
        """As in lm-eval, a BOS is added only if the template has not written one."""
        encode, bos = self._tokenizer.encode_with_specials, self._tokenizer.bos_id
        tokens = [token for part in text.split(_BREAK) for token in encode(part)]
        if self._add_bos and bos is not None and tokens[:1] != [bos]:
            return [bos, *tokens]
        return tokens

    def _render(self, messages: Sequence[Message]) -> str:
        """Like lm-eval, it drops a system message that the template refuses."""
        try:
            return self._text_of(messages)
        except Refusal as refusal:
            others = [each for each in messages if each["role"] != "system"]
            if len(others) == len(messages):
                raise
            text = self._text_of(others)
            if not self._has_warned:
                self._has_warned = True
                logger.warning("Leaving out the task's description, a system message. %s", refusal)
            return text

    def _text_of(self, messages: Sequence[Message]) -> str:
        return ChatRenderer(self._tokenizer, messages, None, self._thinking).prompt_text()
