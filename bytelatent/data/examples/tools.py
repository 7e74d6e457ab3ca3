"""Reads the tools that a record offers the assistant."""

from dataclasses import replace
from typing import Any

from bytelatent.data.chat.messages import parsed
from bytelatent.data.examples.fields import Fields, without_nulls
from bytelatent.data.examples.turns import Turn


def read_tools(fields: Fields) -> Any:
    """As the record spells them, since templates print them as they are."""
    if fields.has_value("tools"):
        tools = fields["tools"]
        if isinstance(tools, str):  # Some sets describe them in prose.
            return tools
        return [parsed(tool) for tool in tools] if isinstance(tools, list) else [tools]
    functions = fields.peek("functions")  # OpenAI's older form
    if isinstance(functions, list) and functions and all(isinstance(f, dict) for f in functions):
        return [{"type": "function", "function": each} for each in fields["functions"]]
    return None


def has_been_in_a_table(tools: Any) -> bool:
    """No schema has null for a parameter. Arrow puts it there, and JSON made of that keeps it."""
    if isinstance(tools, list):
        return any(map(has_been_in_a_table, tools))
    if not isinstance(tools, dict):
        return False
    properties = tools.get("properties")
    if isinstance(properties, dict):
        return None in properties.values()
    return any(map(has_been_in_a_table, tools.values()))


def has_a_tables_turns(items: Any) -> bool:
    """Only Arrow gives a user's turn the key for calls."""
    turns = (item for item in items if isinstance(item, dict)) if isinstance(items, list) else ()
    return any(turn.get("role") == "user" and turn.get("tool_calls", ()) is None for turn in turns)


def has_whole_floats(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_whole_floats, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and value.is_integer()


def without_null_arguments(turn: Turn) -> Turn:
    calls = (replace(call, arguments=without_nulls(call.arguments)) for call in turn.calls)
    return replace(turn, calls=tuple(calls))
