"""Reads and writes Arcee's AFM: a Llama whose feed-forward has no gate, and a squared ReLU.

python -m apps.generate model_path=FOLDER 'plugins=[examples/arcee.py]' prompt=Hello
"""

from dataclasses import replace

import bytelatent as bl


@bl.register_family("arcee")  # the model_type in its config.json
def arcee() -> bl.Family:
    llama = bl.built_in_family("llama")
    # Their key -> our key in `model`, and the value that they assume if it is missing.
    keys = {**llama.keys, "hidden_act": ("activation", "relu2"), "rms_norm_eps": ("norm_eps", 1e-5)}
    return replace(llama, architecture="ArceeForCausalLM", keys=keys, fixed={"ffn_gated": False})
