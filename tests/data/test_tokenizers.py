import io
import json
import pickle

import pytest
import sentencepiece
import tokenizers
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter

from bytelatent.core.errors import UserError
from bytelatent.data import embedded
from bytelatent.data.bpe import train_bpe
from bytelatent.data.tokenizers import load_tokenizer
from bytelatent.pretrained.hf.tokenizer_export import export_tokenizer

TEXT = "He's 12345 naïve 世界\n\n  def f(x):\treturn <s></s> <|endoftext|><|begin_of_text|>"


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("tokenizers"), embedded.texts("python_docs", "*.val.*")
    (folder / "ranks.tiktoken").write_bytes(train_bpe(texts, 600))
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=pieces,
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "pieces.model").write_bytes(pieces.getvalue())
    return {
        "bytes": None,
        "tiktoken": folder / "ranks.tiktoken",
        "sentencepiece": folder / "pieces.model",
        "hf": "openai-community/gpt2",
    }


@pytest.mark.parametrize("name", ["bytes", "tiktoken", "sentencepiece", "hf"])
def test_special_looking_text_stays_text_also_in_saved_copies(name, paths, tmp_path):
    tokenizer = load_tokenizer(name, paths[name])
    tokens = tokenizer.encode(TEXT)
    assert tokenizer.encode_to_array(TEXT + "<|never|>").tolist() == tokenizer.encode(
        TEXT + "<|never|>"
    )
    assert not {tokenizer.bos_id, tokenizer.eos_id} & set(tokens)
    document = tokenizer.encode_document(TEXT, add_bos=True, add_eos=True)
    assert document == [tokenizer.bos_id, *tokens, tokenizer.eos_id]
    assert tokenizer.decode(document) == TEXT
    tokenizer.save(tmp_path)
    for copy in (load_tokenizer(name, tmp_path), pickle.loads(pickle.dumps(tokenizer))):
        assert (copy.encode(TEXT), copy.fingerprint) == (tokens, tokenizer.fingerprint)


def test_a_unigram_model_does_not_find_special_tokens_among_its_pieces(tmp_path):
    model = tokenizers.Tokenizer(tokenizers.models.Unigram([(p, -1.0) for p in ["</s>", *"<>/sa"]]))
    model.add_special_tokens(["</s>"])
    model.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "</s>"}}))
    assert load_tokenizer("hf", tmp_path).encode("a</s>a") == [5, 1, 3, 4, 2, 5]


def test_tiktoken_files_are_read_as_transformers_reads_llama_3s(paths):
    ours = load_tokenizer("tiktoken", paths["tiktoken"])
    theirs = TikTokenConverter(str(paths["tiktoken"]), extra_special_tokens=[]).converted()
    assert ours.encode(TEXT) == theirs.encode(TEXT).ids
    assert (ours.bos_id, ours.eos_id, ours.vocab_size) == (600, 601, 856)
    assert len(ours.encode("the value of the object")) < 8
    assert ours.decode(ours.encode(" " * 2_000_000)) == " " * 2_000_000


def test_hub_tokenizers_match_transformers():
    name = "HuggingFaceTB/SmolLM2-135M"
    ours, theirs = load_tokenizer("hf", name), transformers.AutoTokenizer.from_pretrained(name)
    assert ours.encode(TEXT) == theirs.encode(TEXT, split_special_tokens=True)
    assert (ours.bos_id, ours.eos_id) == (theirs.bos_token_id, theirs.eos_token_id)


def test_training_a_bpe_repeats(paths):
    again = train_bpe(embedded.texts("python_docs", "*.val.*"), 600)
    assert again == paths["tiktoken"].read_bytes()


@pytest.mark.parametrize(
    ("name", "file"),
    [("tiktoken", "sentencepiece"), ("sentencepiece", "tiktoken"), ("hf", "tiktoken")],
)
def test_a_file_of_another_kind_is_refused(name, file, paths):
    with pytest.raises(UserError, match=f"as a {name} tokenizer"):
        load_tokenizer(name, paths[file])


@pytest.mark.parametrize("add_bos", [False, True])
@pytest.mark.parametrize("name", ["bytes", "tiktoken", "sentencepiece", "hf"])
def test_an_exported_tokenizer_gives_the_same_ids_in_transformers(name, add_bos, paths, tmp_path):
    ours = load_tokenizer(name, paths[name])
    export_tokenizer(ours, add_bos, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (theirs.bos_token_id, theirs.eos_token_id) == (ours.bos_id, ours.eos_id)
    for text in ["世界 😀 naïve", *embedded.texts("python_code", "*.val.*")[:20]]:
        assert theirs.encode(text) == ours.encode_document(text, add_bos, add_eos=False)
        assert theirs.decode(theirs.encode(text), skip_special_tokens=True) == text
    assert load_tokenizer("hf", tmp_path).adds_bos == add_bos


def test_a_folder_without_tokenizer_json_keeps_its_settings(paths, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(paths["sentencepiece"].read_bytes())
    added = {"600": {"content": "<|im_end|>", "special": True}}
    settings = {"added_tokens_decoder": added, "eos_token": "<|im_end|>", "add_bos_token": False}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": [600, 2]}))
    tokenizer = load_tokenizer("hf", tmp_path)
    assert (tokenizer.end_ids, tokenizer.adds_bos) == ([600, 2], False)
    text = TEXT.replace("<s></s>", "<|im_end|>")
    assert tokenizer.encode(text) == load_tokenizer("sentencepiece", tmp_path).encode(text)
    assert not tokenizer.specials.keys() & tokenizer.encode(TEXT)
