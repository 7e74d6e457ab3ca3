"""Whether a model can read the ids of another model's tokenizer."""

import json

from bytelatent.data.tokenizer_json import SAMPLE, as_tokenizer_json
from bytelatent.data.tokenizers import HuggingFaceTokenizer, Tokenizer


def find_mismatch(ours: Tokenizer, theirs: Tokenizer) -> str | None:
    """The first thing that `theirs` reads otherwise, as a clause.

    The kind of file does not count, nor which token ends a text: a base model and its chat model
    differ in that. `theirs` may have more added tokens, and either may leave an id reserved.
    """
    if ours.fingerprint == theirs.fingerprint:
        return None
    our_model, their_model = as_tokenizer_json(ours), as_tokenizer_json(theirs)
    our_tokens = {id_: token for token, id_ in our_model.get_vocab().items()}
    their_tokens = {id_: token for token, id_ in their_model.get_vocab().items()}
    our_added = our_model.get_added_tokens_decoder()
    their_added = their_model.get_added_tokens_decoder()

    for id_ in sorted(our_tokens.keys() | their_tokens.keys()):
        our_token, their_token = our_tokens.get(id_), their_tokens.get(id_)
        if our_token == their_token:
            continue
        is_free_here = our_token is None or (id_ in our_added and _is_reserved(our_token))
        if is_free_here and (their_token is None or id_ in their_added):
            continue
        if their_token and id_ in our_added and id_ in their_added and _is_reserved(their_token):
            continue
        return f"the id {id_} is {_spelt(their_token)} there, and {_spelt(our_token)} here"

    # Merges that were derived from another kind of file may be listed in another order.
    are_listed = isinstance(ours, HuggingFaceTokenizer) and isinstance(theirs, HuggingFaceTokenizer)
    our_merges, their_merges = (
        json.loads(model.to_str())["model"].get("merges") for model in (our_model, their_model)
    )
    if ours.encode(SAMPLE) != theirs.encode(SAMPLE) or (are_listed and our_merges != their_merges):
        return "it has the same tokens, but cuts text into them differently"
    return None


def _is_reserved(token: str) -> bool:
    return "reserved" in token or "unused" in token


def _spelt(token: str | None) -> str:
    return "no token" if token is None else repr(token)
