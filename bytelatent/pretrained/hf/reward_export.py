"""Makes transformers read an exported reward model at the token at which we read it.

transformers takes the value of each row's last token that is not the `pad_token_id` of config.json.
Without that id it scores only one text at a time, and if the tokenizer pads with another token, it
takes the value of the padding.
"""

import logging

from bytelatent.core.errors import UserError
from bytelatent.core.schema import RewardToken
from bytelatent.data.config import DataConfig
from bytelatent.data.examples.encoding import Encoder
from bytelatent.data.examples.shapes import Dropped, demonstration
from bytelatent.data.formats.streams import BadRecord
from bytelatent.data.tokenizers import Tokenizer
from bytelatent.pretrained.base import Pretrained

logger = logging.getLogger(__name__)

_CHAT = {"prompt": [{"role": "user", "content": "Why?"}], "completion": "Because."}


def reward_pad_id(stored: Pretrained, stated: int | None) -> int | None:
    """The id to pad with. That which the model's config.json `stated` stays, as we skip it too."""
    tokenizer = stored.tokenizer
    if stated is not None and stated in range(tokenizer.vocab_size):
        if stated not in tokenizer.specials:
            logger.warning(
                "pad_token_id=%d is an ordinary token, so the exported tokenizer cannot pad with "
                "it. In transformers, pad on the left or score one text at a time.",
                stated,
            )
        return stated
    if free := _tokens_that_end_no_text(tokenizer):
        return free[0]
    logger.warning(
        "The tokenizer has no token to spare for padding, so transformers can score only one text "
        "at a time. With EOS as pad_token_id, it would read the reward one token early."
    )
    return None


def warn_if_read_elsewhere(stored: Pretrained) -> None:
    ours = _chat_up_to(stored.reward_token, stored.tokenizer)
    if after := _chat_up_to("last", stored.tokenizer)[len(ours) :]:
        logger.warning(
            "This reward model was trained at its replies' terminator, and transformers reads the "
            "last token. There, cut the %d token(s) that the chat template prints after the "
            "terminator. Or train it again with objective.reward_token=last.",
            len(after),
        )


def _chat_up_to(reward_token: RewardToken, tokenizer: Tokenizer) -> list[int]:
    """The tokens of a short chat, or none if the tokenizer has no template that takes it."""
    config = DataConfig(sources={"": 1})
    encoder = Encoder("outcomes", tokenizer, config, config.seq_len, reward_token=reward_token)
    try:
        return encoder.outcome(demonstration(_CHAT, True)).cells["token"].tolist()
    except (UserError, BadRecord, Dropped):
        return []


def _tokens_that_end_no_text(tokenizer: Tokenizer) -> list[int]:
    """Special tokens, with the tokenizer's own choice of padding first."""
    last = {*tokenizer.end_ids, *_chat_up_to("last", tokenizer)[-1:]}
    named, specials = tokenizer.named_tokens, tokenizer.specials
    free = [id_ for id_ in specials.keys() - last if specials[id_] != named.get("unk_token")]
    return sorted(free, key=lambda id_: (specials[id_] != named.get("pad_token"), id_))
