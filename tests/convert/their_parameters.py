"""Prints how many parameters another trainer's own code gives the model of each recipe.

It runs in that trainer's checkout, and apart from us, since BLT's package has our name.
"""

import json
import runpy
import sys
from importlib import import_module
from unittest.mock import MagicMock

import torch
import yaml
from omegaconf import OmegaConf

# A folder of Lingua -> the module, the model and its arguments.
LINGUAS_MODELS = {
    "apps/main": "apps.main.transformer LMTransformer LMTransformerArgs",
    "apps/mtp": "apps.mtp.transformer LMTransformer LMMTPArgs",
    "apps/mamba": "apps.mamba.mamba LMMamba LMMambaArgs",
    "apps/fastRNN/hawk": "apps.fastRNN.hawk.hawk LMHawk LMHawkArgs",
    "apps/fastRNN/minGRU": "apps.fastRNN.minGRU.mingru LMMinGRU LMMinGRUArgs",
    "apps/fastRNN/minLSTM": "apps.fastRNN.minLSTM.minlstm LMMinLSTM LMMinLSTMArgs",
}
# These need a GPU, and hold no parameters.
KERNELS = """xformers xformers.ops causal_conv1d causal_conv1d.causal_conv1d_interface
    causal_conv1d.causal_conv1d_varlen mamba_ssm.ops.triton.selective_state_update
    apps.mamba.component.causal_conv1d_compilable apps.mamba.component.ssm_compilable
    apps.fastRNN.component.compilable_scan accelerated_scan accelerated_scan.ref lingua.probe"""


def build(source, path, vocab_size):
    with open(path) as file:
        recipe = yaml.safe_load(file)
    if source == "automodel":
        del recipe["model"]["_target_"]
        module = runpy.run_path("nemo_automodel/components/models/gpt2.py")
        return module["build_gpt2_model"](**recipe["model"])
    if source == "blt":
        module = import_module("bytelatent.transformer")
        return module.LMTransformer(module.LMTransformerArgs(**recipe["entropy_model"]))
    name, model, arguments = LINGUAS_MODELS[path.partition("/configs/")[0]].split()
    module = import_module(name)
    schema = OmegaConf.structured(getattr(module, arguments))
    settings = OmegaConf.merge(schema, recipe["model"], {"vocab_size": vocab_size})
    return getattr(module, model)(OmegaConf.to_object(settings))


if __name__ == "__main__":
    source, vocab_size, *paths = sys.argv[1:]
    sys.path.insert(0, ".")
    sys.modules.update({name: MagicMock() for name in KERNELS.split()})
    with torch.device("meta"):
        models = {path: build(source, path, int(vocab_size)) for path in paths}
    print(json.dumps({path: sum(p.numel() for p in models[path].parameters()) for path in paths}))
