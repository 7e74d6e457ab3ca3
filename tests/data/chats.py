"""Small chat templates, and examples as text with brackets around what is supervised."""

import json
from functools import cache
from itertools import groupby

import tokenizers
import transformers

from bytelatent.data.config import DataConfig
from bytelatent.data.examples.encoding import Encoder
from bytelatent.data.tokenizers import HuggingFaceTokenizer

BEGIN, END, EOS = "<|begin|>", "<|end|>", "<|eos|>"
CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}"
)
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
TAGGED = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|begin|>{{ m.role }}:" + THOUGHT + "{{ m.content }}" + CALLS
    + "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|begin|>assistant:{% endif %}"
)  # fmt: skip
# It lists the tools before the last question, so each new question rewrites the earlier text.
MOVING_TOOLS = (
    "{% set questions = messages | selectattr('role', 'eq', 'user') | list %}"
    "{% for m in messages %}{% if m.role == 'assistant' %}" + THOUGHT + "{{ m.content }}" + CALLS
    + "<|end|>{% else %}{% if tools and m is sameas questions[-1] %}{{ tools | tojson }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}[/{{ m.role }}]{% endif %}{% endfor %}"
)  # fmt: skip
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


def call(name="tide", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


@cache
def _model():
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=[EOS, BEGIN, END],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    model.train_from_iterator(["the tide is high and the moon is low user assistant"], trainer)
    return model.to_str()


def their_tokenizer(template=TAGGED, pad=None):
    model = tokenizers.Tokenizer.from_str(_model())
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, eos_token=END, pad_token=pad, chat_template=template
    )


@cache
def our_tokenizer(template=TAGGED):
    settings = json.dumps({"eos_token": END, "chat_template": template})
    return HuggingFaceTokenizer(
        {"tokenizer.json": _model().encode(), "tokenizer_config.json": settings.encode()}
    )


def encoder(template=TAGGED, kind="demonstrations", **options):
    config = DataConfig(sources={"": 1}, add_bos=False, **options)
    return Encoder(kind, our_tokenizer(template), config, longest=100_000)


def runs_of(example):
    """Of a demonstration: each stretch of text, with whether it is supervised."""
    tokens = [*example.cells["token"].tolist(), int(example.cells["target"][-1])]
    marked = zip(tokens, [False, *example.is_scored.tolist()], strict=True)
    return [
        (is_supervised, decoded([token for token, _ in run]))
        for is_supervised, run in groupby(marked, key=lambda pair: pair[1])
    ]


@cache
def _decoder():
    return tokenizers.Tokenizer.from_str(_model())


def decoded(tokens):
    return _decoder().decode(list(tokens), skip_special_tokens=False)


def supervised(example):
    return [text for is_supervised, text in runs_of(example) if is_supervised]


def text_of(example):
    return "".join(text for _, text in runs_of(example))
