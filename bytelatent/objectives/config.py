"""The `objective` group."""

from typing import Literal

from bytelatent.core.schema import Section


class ObjectiveConfig(Section):
    name: Literal["next_token"] = "next_token"
    """What training minimises."""
