"""The tokens that a chat template puts between one of the model's turns and its next.

Rendering the whole conversation again would tokenize the model's words anew, and many templates
rewrite earlier turns. So the results are rendered behind a stand-in for the model's turn.
"""

from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

from bytelatent.core.errors import UserError
from bytelatent.data.chat import ChatRenderer, Message
from bytelatent.data.chat.template import Refusal
from bytelatent.data.tokenizers import Tokenizer

_CALL_ID = "call00000"  # Mistral's template insists on nine letters and digits.


def tokens_between_turns(
    tokenizer: Tokenizer,
    results: Sequence[Message],
    thinking: bool | None,
    has_terminator: bool,
    tools: Any = None,
    variables: Mapping[str, Any] | None = None,
) -> list[int]:
    """Up to the opening of the next turn. `has_terminator`: the model has written its own."""

    def render(words: str, messages: Sequence[Message], as_call: bool) -> list[int]:
        turn: Message = {"role": "assistant", "content": words}
        if as_call:
            function = {"name": messages[0].get("name", "tool"), "arguments": {"text": words}}
            call = {"id": _CALL_ID, "type": "function", "function": function}
            turn = {"role": "assistant", "content": "", "tool_calls": [call]}
            messages = [{"tool_call_id": _CALL_ID, **each} for each in messages]
        conversation = [{"role": "user", "content": "Hi"}, turn, *messages]
        return ChatRenderer(tokenizer, conversation, tools, thinking, variables).prompt_tokens()

    as_call = False
    try:
        tokens = render("A", results, as_call)
    except Refusal:  # Some templates take a result only after a call.
        as_call = True
        tokens = render("A", results, as_call)

    # Where two renderings differ shows where the turn's words end, and where the results begin.
    with_other_words = render("B", results, as_call)
    words_end = len(tokens) - len(commonprefix([tokens[::-1], with_other_words[::-1]]))
    changed = [{**each, "content": f"\N{SECTION SIGN}{each['content']}"} for each in results]
    with_other_results = render("A", changed, as_call)
    results_start = len(commonprefix([tokens, with_other_results]))
    if tokens in (with_other_words, with_other_results):
        raise UserError(
            f"The chat template leaves out a reply, or the message of the role "
            f"{results[0]['role']} after it. Have the environment return another role, such as "
            "user, or set data.chat_template to another."
        )

    between = range(words_end, results_start)
    terminator = next((place for place in between if tokens[place] in tokenizer.end_ids), None)
    if terminator is None:
        return tokens[words_end:]
    return tokens[terminator + has_terminator :]
