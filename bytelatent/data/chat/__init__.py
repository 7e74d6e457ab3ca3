"""Conversations as tokens, through a chat template."""

from bytelatent.core.errors import UserError
from bytelatent.data.chat.messages import Message
from bytelatent.data.chat.renderer import ChatRenderer, ending_with_its_turns, with_template
from bytelatent.data.chat.template import Refusal
from bytelatent.data.tokenizers import TEMPLATE_FILE, Tokenizer

__all__ = [
    "TEMPLATE_FILE",
    "ChatRenderer",
    "Message",
    "Refusal",
    "Tokenizer",
    "UserError",
    "ending_with_its_turns",
    "with_template",
]
