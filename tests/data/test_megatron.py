import os
import struct

import numpy as np
import pytest

import bytelatent as bl
from bytelatent.data.config import SourcesConfig
from bytelatent.data.formats.megatron import write_pair
from bytelatent.data.sources import Source
from bytelatent.data.tokenizers import ByteTokenizer, load_tokenizer
from tests.helpers import column, debug_config, fit, write_jsonl


def write_by_hand(prefix, sequences, boundaries, code=4, kind="<i4", modes=False):
    """From the format's description."""
    lengths = [len(each) for each in sequences]
    offsets = np.cumsum([0, *lengths[:-1]]) * np.dtype(kind).itemsize
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(boundaries))
    index += struct.pack(f"<{len(lengths)}i{len(lengths)}q", *lengths, *offsets)
    index += struct.pack(f"<{len(boundaries)}q", *boundaries) + bytes(len(lengths) * modes)
    prefix.with_suffix(".idx").write_bytes(index)
    prefix.with_suffix(".bin").write_bytes(np.array(np.concatenate(sequences), kind).tobytes())
    return prefix


def documents_of(prefix, vocab_size=2**17):
    documents = Source.find(str(prefix), SourcesConfig()).open_training(vocab_size)
    return [documents[number].tolist() for number in range(len(documents))]


@pytest.mark.parametrize("modes", [False, True])
@pytest.mark.parametrize("name", ["a", "a.idx", "a.bin", ""])
def test_a_document_is_its_sequences_joined(name, modes, tmp_path):
    write_by_hand(tmp_path / "a", [[1, 2], [70_000], [4, 5, 6]], [0, 2, 2, 3], modes=modes)
    assert documents_of(tmp_path / name) == [[1, 2, 70_000], [], [4, 5, 6]]


@pytest.mark.parametrize(("size", "code", "kind"), [(65_499, 8, "<u2"), (65_500, 4, "<i4")])
def test_a_written_pair_has_the_described_bytes(size, code, kind, tmp_path):
    write_pair(tmp_path / "ours.idx", [[7, 8], [9]], size)
    write_by_hand(tmp_path / "theirs", [[7, 8], [9]], [0, 1, 2], code, kind)
    for suffix in ("idx", "bin"):
        assert (tmp_path / f"ours.{suffix}").read_bytes() == (
            tmp_path / f"theirs.{suffix}"
        ).read_bytes()


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda p: os.truncate(p.with_suffix(".idx"), 50), r"a\.idx is damaged.*calls for"),
        (lambda p: os.truncate(p.with_suffix(".bin"), 8), r"a\.idx is damaged.*a\.bin has 8"),
        (lambda p: p.with_suffix(".bin").unlink(), r"Cannot read .*a\.bin"),
        (lambda p: p.with_suffix(".idx").unlink(), r"Cannot read .*a\.idx"),
        (lambda p: write_by_hand(p, [[1], [300]], [0, 2]), r"a\.bin has the token id 300"),
        (lambda p: write_by_hand(p, [[1], [-1]], [0, 2]), r"a\.bin has the token id -1"),
        (lambda p: write_by_hand(p, [[1], [2]], [0, 3]), "do not cover its sequences"),
    ],
)
def test_a_bad_pair_is_named(harm, message, tmp_path):
    harm(write_by_hand(tmp_path / "a", [[1, 2], [3]], [0, 1, 2]))
    with pytest.raises(bl.UserError, match=message):
        documents_of(tmp_path / "a", vocab_size=300)


def test_megatrons_own_pair_decodes_to_text_and_splits_as_megatron_does(public_data):
    prefix = public_data / "megatron/meg-gpt2-openwebtext_text_document"
    documents = documents_of(prefix, vocab_size=5000)
    assert (len(documents), sum(map(len, documents))) == (1000, 1_361_845)
    assert {document[-1] for document in documents} == {4999}
    assert " the " in load_tokenizer("hf", "openai-community/gpt2").decode(documents[0])
    source = Source.find(str(prefix), SourcesConfig(split="90,5,5"))
    training, held_out = source.open_training(5000), source.open_validation(5000)
    assert (len(training), len(held_out), held_out[0].tolist()) == (900, 50, documents[900])


def test_tokens_train_and_validate_as_the_text_that_they_came_from(tmp_path):
    for name in "ab":
        texts = [f"{name} is document {n}. " * (n % 5 + 1) for n in range(40)]
        write_jsonl(tmp_path / f"text/{name}/x.jsonl", texts)
        (tmp_path / "ids").mkdir(exist_ok=True)
        ids = [ByteTokenizer({}).encode_document(text, True, True) for text in texts]
        write_pair(tmp_path / f"ids/{name}.idx", ids, 260)
    for kind in ("text", "ids"):
        settings = [
            f"data.root_dir={tmp_path / kind}",
            "data.sources={a:3,b:1}",
            "data.split=90,5,5",
        ]
        fit(debug_config(tmp_path / f"run of {kind}", *settings, "steps=3"))
    runs = [bl.Run(tmp_path / f"run of {kind}") for kind in ("text", "ids")]
    assert column(runs[0].path) == column(runs[1].path)
    assert runs[0].evals.equals(runs[1].evals)
    assert len(runs[0].evals) == 4
