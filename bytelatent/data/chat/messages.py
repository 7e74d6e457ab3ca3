"""Messages as chat templates take them, which is OpenAI's form."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]

# transformers takes the first of these that a message has.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class JsonText(str):
    """A tool's result that was an object. Printed or passed to `tojson`, it gives the same JSON."""

    is_json = True


def is_message(message: object) -> bool:
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        return False
    content = message.get("content")
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))


def normalized(message: Message) -> Message:
    """As transformers hands it to a template: without nulls, and with both names of reasoning."""
    result = {key: value for key, value in message.items() if value is not None}
    result.setdefault("content", "")
    for key in REASONING_KEYS:
        if key in result:
            return {"thinking": result[key], **result, "reasoning_content": result[key]}
    return result


def functions_called(message: Message) -> list[Mapping[str, Any]]:
    """The `name` and `arguments` of each call, with or without OpenAI's wrapper around them."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list) or not all(isinstance(call, Mapping) for call in calls):
        return []
    functions = [call.get("function", call) for call in calls]
    return functions if all(isinstance(each, Mapping) for each in functions) else []


def with_each_call(message: Message, key: str, change: Callable[[Any], Any]) -> Message:
    """Changes the `name` or the `arguments` of every call."""
    functions = functions_called(message)
    if not functions:
        return message
    calls = []
    for call, function in zip(message["tool_calls"], functions, strict=True):
        if key in function:
            function = {**function, key: change(function[key])}
        calls.append({**call, "function": function} if "function" in call else function)
    return {**message, "tool_calls": calls}


def with_arguments(messages: Sequence[Message], change: Callable[[Any], Any]) -> list[Message]:
    return [with_each_call(message, "arguments", change) for message in messages]


def parsed(arguments: Any) -> Any:
    """OpenAI has a call's arguments as JSON in a string. Other text is left as it is."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments


def as_json(arguments: Any) -> str:
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments, ensure_ascii=False, default=str)
