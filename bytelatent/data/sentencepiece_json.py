"""A SentencePiece model in the form of Hugging Face's tokenizers."""

from collections.abc import Mapping

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers

_SPACE = "▁"


def merges_of(priority: Mapping[str, float]) -> list[tuple[str, str]]:
    """Every way to make a token of two others, in the order in which the tokens form."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(priority, key=priority.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in priority and token[cut:] in priority
    ]


def from_sentencepiece(content: bytes) -> tokenizers.Tokenizer:
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(content)
    training, spec, pieces = proto.trainer_spec, proto.normalizer_spec, proto.pieces
    model: models.Model
    if training.model_type == training.BPE:
        model = models.BPE(
            {each.piece: id_ for id_, each in enumerate(pieces)},
            merges_of({each.piece: -each.score for each in pieces if each.type == each.NORMAL}),
            unk_token=pieces[training.unk_id].piece,
            fuse_unk=True,
            byte_fallback=training.byte_fallback,
        )
    else:
        # Here control pieces could match text, unless anything else is likelier.
        scored = [(p.piece, -1e3 if p.type in (p.CONTROL, p.UNKNOWN) else p.score) for p in pieces]
        model = models.Unigram(scored, training.unk_id, training.byte_fallback)
    tokenizer = tokenizers.Tokenizer(model)
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps += [normalizers.Precompiled(spec.precompiled_charsmap)]
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), "")]
    steps += [normalizers.Prepend(_SPACE)] * spec.add_dummy_prefix
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        + [decoders.Strip(" ", 1)] * spec.add_dummy_prefix
    )
    tokenizer.add_special_tokens([p.piece for p in pieces if p.type in (p.CONTROL, p.UNKNOWN)])
    tokenizer.add_tokens([AddedToken(p.piece) for p in pieces if p.type == p.USER_DEFINED])
    return tokenizer
