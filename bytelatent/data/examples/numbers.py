"""The number that a text gives as its answer."""

import re
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any

from bytelatent.data.formats.streams import BadRecord

_DECIMAL = r"(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d\d?(?!\d))?"
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?{_DECIMAL}(?:/{_DECIMAL})?", re.ASCII)
_MARK = re.compile(r"####|\\boxed\{|<answer>")
_FIELDS = ("answer", "ground_truth", "solution", "label", "output", "completion")


def final_number(text: str) -> Fraction | None:
    """The first after the last mark of an answer, or else the last of all."""
    *earlier, ending = _MARK.split(_plain(text))
    if numbers := _NUMBER.findall(ending):
        top, _, bottom = numbers[0 if earlier else -1].replace(",", "").partition("/")
        with suppress(ValueError, ZeroDivisionError):  # thousands of digits, or 1/0
            return Fraction(top) / Fraction(bottom or 1)
    return None


def expected_number(fields: Mapping[str, Any]) -> Fraction:
    """A record's answer must be one number and no more, or a wrong one could be rewarded."""
    text = next((str(fields[name]) for name in _FIELDS if name in fields), "")
    answer = re.split(r"\}|</answer>", _MARK.split(_plain(text))[-1])[0].strip(" \t\r\n.%")
    if not _NUMBER.fullmatch(answer) or (number := final_number(text)) is None:
        raise BadRecord(
            f"the verifier needs one number in {' or '.join(_FIELDS[:3])}, alone or after ####, "
            f"and finds {answer[:40]!r}. For other answers, give objective.reward.function."
        )
    return number


def _plain(text: str) -> str:
    text = re.sub(r"\\?\$", "", text).replace("\N{MINUS SIGN}", "-").replace("{,}", ",")
    return re.sub(r"\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}", r"\1/\2", text)
