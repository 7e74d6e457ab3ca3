import random
from itertools import pairwise

import pytest
import torch

import bytelatent as bl
from bytelatent.data import embedded
from bytelatent.generation.config import Sampling
from bytelatent.models.blt.config import PatcherConfig
from bytelatent.models.blt.patching import Sample, offsets_in, patch_ends
from tests.blt.conftest import TEXT
from tests.helpers import logits_of

CONTENT = TEXT.encode()


def ids_of(content):
    return [1, *(byte + 4 for byte in content)]


def plain_starts(config, ids, h):
    """The rules as they are usually stated, for the positions from 0 to len(ids)."""

    def is_gap(t):
        byte = bytes([ids[t] - 4]) if ids[t] >= 4 else None
        return byte is not None and not byte.isalnum() and not 0x80 <= byte[0] < 0xC0

    rules = {
        "global": lambda t: h[t] > config.threshold,
        "monotonic": lambda t: t == 1 or h[t] - h[t - 1] > config.threshold,
        "combined": lambda t: (
            t == 1 or (t != 2 and h[t] > config.threshold and h[t] - h[t - 1] > config.min_rise)
        ),
        "space": lambda t: ids[t] < 4 or (is_gap(t) and not is_gap(t - 1)),
        "static": lambda t: (t + 1) % config.patch_size == 0,
    }
    starts = [0, 1, *(t + 1 for t in range(1, len(ids)) if rules[config.rule](t))]
    spans = pairwise([*starts, len(ids) + 1])
    return [
        at for start, stop in spans for at in range(start, stop, config.max_patch_size or 10**6)
    ]


@pytest.mark.parametrize("longest", [None, 1, 4])
@pytest.mark.parametrize(
    "settings",
    [
        {"threshold": 0.8},
        {"rule": "monotonic", "threshold": 0.4},
        {"rule": "combined", "threshold": 0.6, "min_rise": 0.2},
        {"rule": "space"},
        {"rule": "static", "patch_size": 6},
    ],
)
def test_each_rule_cuts_each_document_as_stated(settings, longest):
    config, rng = PatcherConfig(**settings, max_patch_size=longest), random.Random(0)
    documents = [[*ids_of(CONTENT), 2], ids_of(rng.randbytes(600)), [1]]
    entropies = [[rng.random() for _ in ids] for ids in documents]
    tokens, h = (torch.cat(list(map(torch.tensor, x)))[None] for x in (documents, entropies))
    segments = torch.tensor([[n for n, ids in enumerate(documents) for _ in ids]])
    ends = patch_ends(config, Sample(tokens, offsets_in(tokens, segments), h))[0]
    for ids, own, found in zip(
        documents, entropies, ends.split([*map(len, documents)]), strict=True
    ):
        assert [0, *(found.nonzero()[:, 0] + 1).tolist()] == plain_starts(config, ids, own)


def test_a_byte_changes_no_earlier_logit_or_boundary(trained):
    model = bl.load(trained)
    logits, starts = model.logits([ids_of(CONTENT)])[0], model.patches(CONTENT).starts
    assert 8 < len(starts) < 40
    for place in range(0, len(CONTENT), 2):
        changed = CONTENT[:place] + b" x"[CONTENT[place] == 32 :][:1] + CONTENT[place + 1 :]
        gaps = (model.logits([model._model.encode_context(changed)])[0] - logits).abs().amax(1)
        assert gaps[: place + 1].max() < 1e-5 < 1e-2 < gaps[place + 1]
        kept = [[s for s in each if s <= place] for each in (starts, model.patches(changed).starts)]
        assert kept[0] == kept[1]


@torch.no_grad()
def test_neither_other_rows_nor_other_documents_matter(trained):
    model = bl.load(trained)._decoder
    first, second = (torch.tensor([ids_of(text[:40])]) for text in (CONTENT, CONTENT[::-1]))
    alone = torch.cat([logits_of(model, first), logits_of(model, second)])
    joined, places = torch.cat([first, second], 1), torch.arange(82)[None]
    packed = logits_of(model, joined, places % 41, segment_ids=places // 41).view_as(alone)
    for together in (logits_of(model, torch.cat([first, second])), packed):
        torch.testing.assert_close(together, alone, rtol=0, atol=1e-5)


def test_cached_generation_equals_uncached_and_thinks_once_for_each_patch(trained):
    model, prompts = bl.load(trained), [CONTENT[:50], b"", CONTENT[60:]]
    steps, thoughts = [], []
    model._decoder.latent.register_forward_hook(
        lambda _, x, y: thoughts.append(y.shape[:2].numel())
    )

    def note_and_forbid_the_end(_, inputs, logits):
        steps.append(logits.view(3, -1))
        return logits.index_fill(-1, torch.tensor([model._model.tokenizer.eos_id]), -torch.inf)

    with model._decoder.register_forward_hook(note_and_forbid_the_end):
        sampling = Sampling(max_new_tokens=30, temperature=1.0)
        rows = model._model.go_on(list(map(ids_of, prompts)), sampling, [1, 2, 4])
    cached, seen = torch.stack(steps, 1), sum(thoughts)
    order = sorted(rows, key=lambda row: -len(row.prompt))
    patcher, whole_patches = model._decoder.patcher, 0
    for row, logits in zip(order, cached, strict=True):
        fed = row.prompt + row.tokens[:-1]
        torch.testing.assert_close(logits, model.logits([fed])[0, -30:], rtol=0, atol=1e-4)
        whole_patches += int(patcher.ends(patcher.of_text(fed)).sum())
    assert seen == whole_patches


def test_rows_that_finish_early_leave_the_others_alone(imported):
    options = {"seed": 0, "temperature": 1.0, "max_new_tokens": 40, "end_tokens": [*range(4, 14)]}
    prompts = ["a", TEXT, "bcd efg", "Ω"]
    together = bl.load(imported).generate(prompts, **options)
    assert together == bl.load(imported, max_tokens=1).generate(prompts, **options)
    assert len(set(map(len, together))) > 2


def test_streaming_yields_whole_characters(imported):
    model, options = bl.load(imported), {"seed": 0, "temperature": 1.0, "max_new_tokens": 120}
    pieces = list(model.stream("é", **options))
    assert "".join(pieces) == model.generate(["é"], **options)[0]
    assert any(len(c.encode()) > 1 and c != "\ufffd" for piece in pieces for c in piece)


def test_the_threshold_gives_the_mean_size_on_other_text(trained):
    model = bl.load(trained)
    if (config := model._decoder.patcher.config).needs_entropies:
        text = "".join(embedded.texts("python_code", "*.val.*")[:90])
        text += "".join(embedded.texts("python_docs", "*.val.*")[:30])
        rows = [text[at : at + 128] for at in range(0, len(text), 512)]
        size = sum(map(len, rows)) / sum(len(model.patches(row).starts) for row in rows)
        assert size == pytest.approx(config.patch_size, rel=0.1)
    else:
        assert config.threshold is None


@pytest.mark.parametrize("content", [b"", b"\0\0a\0", b"\xff\xfe\x80 \xc3", b"a" * 2**20])
def test_any_bytes_are_patched_and_continued(imported, content):
    model = bl.load(imported)
    patches = model.patches(content, rule="space") if len(content) > 99 else model.patches(content)
    assert b"".join(patches.pieces) == content and all(patches.pieces)
    assert model.generate([content], max_new_tokens=4) == [
        "".join(model.stream(content, max_new_tokens=4))
    ]


def test_the_picture_keeps_the_text_as_text(imported, entropy_model, tmp_path):
    patches = bl.load(imported).patches(b"<b>$x^2$ \xff" + CONTENT)
    patches.save(tmp_path / "picture.svg")
    assert "<b>" not in (tmp_path / "picture.svg").read_text()
    assert patches._repr_png_().startswith(b"\x89PNG")
    labels = [text.get_text() for text in patches.figure().axes[0].texts]
    assert labels[:11] == [*"<b>$x^2$·", "FF", "D"]
    by_itself = bl.load(entropy_model).patches(TEXT * 4, patch_size=6)
    assert len(by_itself.text) / len(by_itself.starts) == pytest.approx(6, rel=0.05)
    assert by_itself.starts[1:] == [
        n for n, entropy in enumerate(by_itself.entropies) if n and entropy > by_itself.threshold
    ]
    with pytest.raises(bl.UserError, match="Cannot write"):
        patches.save(tmp_path / "picture.doc")
