"""The recipes of facebookresearch/blt, which is a fork of Lingua."""

from bytelatent.convert.translation import Translation, Values

_SIGNS = ("data.tokenizer_args.", "data.patcher_args.", "entropy_model.", "model.patching_mode")
_REMEDY = "Start from +experiment=blt_1b, which has the published model's settings."


def is_recipe(theirs: Values) -> bool:
    return any(key.startswith(_SIGNS) for key in theirs)


def in_linguas_words(theirs: Values) -> Values:
    """An entropy model is Lingua's Llama, under another section's name."""
    if not theirs.get("train_entropy_model"):
        return theirs
    kept = {key: value for key, value in theirs.items() if key.partition(".")[0] != "model"}
    return {key.replace("entropy_model.", "model.", 1): value for key, value in kept.items()}


def refuse_a_blt(t: Translation) -> None:
    """Names what our BLT lacks of the recipe's, if anything."""
    t.skip("It is not read, since the model is not converted.", *t.known)
    hashes, pooling = (
        "model.encoder_hash_byte_group_nb_functions",
        "model.cross_attn_all_layers_encoder",
    )
    if "model.encoder_hash_byte_group_size" in t and t.count(hashes, 3) > 1:
        t.lack("several hashes of an n-gram", f"An n-gram has one hash here. {_REMEDY}", hashes)
    if t.is_on(pooling) and t.count("model.n_layers_local_encoder", 8) > 1:
        reason = f"Bytes are pooled once here, after the encoder's last layer. {_REMEDY}"
        t.lack("pooling in every layer of a BLT's encoder", reason, pooling)
    if not t.lacking:
        t.refuse(f"Of BLT's trainer, only the entropy model converts. {_REMEDY}", "model")


def translate_entropy_model(t: Translation) -> None:
    t.credit("model", "train_entropy_model")
    names = {"blt": "bytes", "bytes": "bytes"}
    t.choose("data.tokenizer.name", "data.tokenizer_args.name", names, "bytes")
    if t.text("data.patcher_args.patching_mode", "entropy") != "byte":
        reason = "data.seq_len counts bytes here, which in BLT's trainer takes the mode byte."
        t.refuse(reason, "data.patcher_args.patching_mode")
    t.put("data.doc_masking", "block" in t.text("model.attn_bias_type"), "model.attn_bias_type")
    t.copy("stop.every_steps", "max_steps")
