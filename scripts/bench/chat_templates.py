"""Checks what is supervised under each chat template of a folder, against transformers.

  python -m scripts.bench.chat_templates FOLDER [FOLDER ...] [--verbose]

TRL keeps real templates in trl/chat_templates, and vLLM in examples. Each gets a tokenizer of bytes
with its tags as special tokens. A result is right if

- the text is that of `apply_chat_template`, up to the last reply's end and any EOS after it,
- each reply and each call that it has is supervised, the last of them with a terminator,
- no word of the system, the user or a tool is, nor the end of their turns or the list of tools, and
- whatever the template leaves out is warned of.

Exits with status 1 if any result is neither right nor refused by name.
"""

import argparse
import json
import re
import sys
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from bytelatent.core.errors import UserError
from bytelatent.data.chat import ending_with_its_turns, with_template
from bytelatent.data.config import DataConfig
from bytelatent.data.examples.encoding import Encoder
from bytelatent.data.tokenizers import HuggingFaceTokenizer, Tokenizer

Record = dict[str, Any]

_SPECIAL = re.compile(
    r"<[|\uff5c][^\s<>'\"]{1,30}>|<\w+[|]>|</?s>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
)
_PORT = {"port": {"type": "string", "description": "Where"}}
_TOOL = {
    "name": "tide_at",
    "description": "TOOLTEXT",
    "parameters": {"type": "object", "properties": _PORT, "required": ["port"]},
}


def _said(role: str, content: str) -> Record:
    return {"role": role, "content": content}


def _round(number: int) -> list[Record]:
    function = {"name": "tide_at", "arguments": {"port": f"CALL{number}"}}
    call = {"id": f"call0000{number}", "type": "function", "function": function}
    return [
        _said("user", f"USER{number} asks"),
        _said("assistant", "") | {"tool_calls": [call]},
        _said("tool", f"RESULT{number}") | {"tool_call_id": call["id"], "name": "tide_at"},
        _said("assistant", f"REPLY{number} says"),
    ]


def _exchange(number: int) -> list[Record]:
    return [_said("user", f"USER{number} asks"), _said("assistant", f"REPLY{number} says")]


_TOOLS = [{"type": "function", "function": _TOOL}]
CONVERSATIONS: dict[str, Record] = {
    "three turns": {"messages": [*_exchange(1), *_exchange(2), *_exchange(3)]},
    "a system turn": {"messages": [_said("system", "SYSTEM1 rules"), *_exchange(1)]},
    "one tool call": {"messages": _round(1), "tools": _TOOLS},
    "two rounds": {"messages": [*_round(1), *_round(2)], "tools": _TOOLS},
}


def tokenizers_for(path: Path) -> tuple[Tokenizer, Any]:
    """Ours, and transformers'."""
    template = path.read_text("utf-8")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    model.add_special_tokens(["<s>", "</s>", *sorted(set(_SPECIAL.findall(template)))])
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    files = {"tokenizer.json": model.to_str(), "tokenizer_config.json": json.dumps(named)}
    ours = HuggingFaceTokenizer({name: text.encode() for name, text in files.items()})
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, chat_template=template, **named
    )
    return ending_with_its_turns(with_template(ours, str(path))), theirs


def their_text(theirs: Any, record: Record) -> str | None:
    """With the arguments as objects, or else as JSON. None if transformers cannot render either."""
    as_json = json.loads(json.dumps(record["messages"]))
    for message in as_json:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    for messages in (record["messages"], as_json):
        try:
            text = theirs.apply_chat_template(messages, tools=record.get("tools"), tokenize=False)
        except Exception:  # A template can raise anything.
            continue
        # Our examples are all dated at midnight, so that they repeat.
        return re.sub(r"\d\d:\d\d:\d\d", "00:00:00", text)
    return None


def judge(path: Path, ours: Tokenizer, theirs: Any, record: Record) -> tuple[str, str]:
    """The verdict, and the example with brackets around what is supervised, or the refusal."""
    expected = their_text(theirs, record)
    try:
        example, remarks = Encoder("demonstrations", ours, DataConfig(sources={"": 1}), 10**6)(
            record
        )
    except UserError as error:
        if str(path) not in str(error):
            return "WRONG: refused without its name", str(error)
        prints_all = expected and not _missing(record, expected, "REPLY|CALL")
        return "refused" if prints_all else "refused; it cannot print this", str(error)
    tokens = [*example.cells["token"].tolist(), int(example.cells["target"][-1])]
    marked = zip(tokens, [False, *example.is_scored.tolist()], strict=True)
    runs = [
        (is_supervised, theirs.decode([token for token, _ in run]))
        for is_supervised, run in groupby(marked, key=lambda pair: pair[1])
    ]
    text = "".join(piece for _, piece in runs)
    supervised = "\n".join(piece for is_supervised, piece in runs if is_supervised)
    shown = "".join(f"⟦{piece}⟧" if is_supervised else piece for is_supervised, piece in runs)
    is_warned = any(remark.startswith("lose ") for remark in remarks)
    faults = {
        "another text": expected is None or not expected.startswith(text.removesuffix("</s>")),
        "supervises others' words": re.search("SYSTEM1|USER[0-9]|RESULT[0-9]|TOOLTEXT", supervised),
        "misses a reply": _missing(record, supervised, "REPLY|CALL")
        - _missing(record, expected or ""),
        "supervises the end of another's turn": any(
            ours.end_pattern.search(re.split("REPLY|CALL", piece)[0])
            for is_supervised, piece in runs
            if is_supervised
        ),
        "has no terminator": tokens[-1] not in ours.end_ids,
        "drops text in silence": _missing(record, text) and not is_warned,
    }
    for fault, is_present in faults.items():
        if is_present:
            return f"WRONG: {fault}", shown
    return "right, with a warning" if is_warned else "right", shown


def _missing(record: Record, text: str, kinds: str = "SYSTEM|USER|REPLY|CALL|RESULT") -> set[str]:
    words = re.findall(f"(?:{kinds})[0-9]", json.dumps(record))
    return {word for word in words if word not in text}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--verbose", action="store_true", help="show each example and refusal")
    arguments = parser.parse_args()
    paths = [path for folder in arguments.folders for path in sorted(folder.rglob("*.jinja"))]
    if not paths:
        parser.error("There is no .jinja file there.")
    counts = {name: Counter[str]() for name in CONVERSATIONS}
    for path in paths:
        ours, theirs = tokenizers_for(path)
        for name, record in CONVERSATIONS.items():
            verdict, shown = judge(path, ours, theirs, record)
            counts[name][verdict] += 1
            if arguments.verbose or verdict.startswith("WRONG"):
                print(f"{path}, {name}: {verdict}: {shown!r}", file=sys.stderr)
    verdicts = sorted({verdict for each in counts.values() for verdict in each}, reverse=True)
    print(f"| {len(paths)} templates | {' | '.join(verdicts)} |")
    print("| --- " * (len(verdicts) + 1) + "|")
    for name, each in counts.items():
        print(f"| {name} | {' | '.join(str(each[verdict]) for verdict in verdicts)} |")
    sys.exit(any(verdict.startswith("WRONG") for verdict in verdicts))


if __name__ == "__main__":
    main()
