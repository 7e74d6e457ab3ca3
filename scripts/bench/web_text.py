"""Real text for the benchmarks that learn: OpenWebText, as Megatron's test data has it."""

from pathlib import Path

from bytelatent.data.bpe import train_bpe
from bytelatent.data.formats.megatron import Pair
from bytelatent.data.tokenizers import load_tokenizer
from bytelatent.system.files import write_rows

HELD_OUT = 40


def write_texts(data: Path, folder: Path) -> list[str]:
    """Writes web.jsonl and bpe.tiktoken. Returns the openings of the held-out pages."""
    pair = Pair.open(next((data / "megatron").glob("*.idx")))
    decode = load_tokenizer("hf", "openai-community/gpt2").decode
    texts = [decode(pair[number][:-1].tolist()) for number in range(len(pair))]
    write_rows(folder / "web.jsonl", [{"text": text} for text in texts[HELD_OUT:]])
    (folder / "bpe.tiktoken").write_bytes(train_bpe(texts[HELD_OUT:], 3840))
    return [text[:2000] for text in texts[:HELD_OUT]]
