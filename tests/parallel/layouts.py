"""Trains many layouts on one set of ranks, since starting ranks takes longer than a short run."""

import tempfile
import traceback
from functools import cache

import torch

from tests.helpers import debug_config, losses_and_gradients, on_ranks

DROPOUTS = "embedding_dropout:0,attention_dropout:0,residual_dropout:0"
SMALL = f"dim:32,n_layers:4,vocab_size:261,max_seqlen:64,init_base_std:0.1,{DROPOUTS}"
BLOOM = f"model=bloom_560m model={{{SMALL},n_heads:4,multiple_of:1}}"
# Sizes that no layout divides evenly, wherever that is allowed.
MODELS = {
    "llama": "model={dim:32,vocab_size:261,ffn_dim:37}",
    "tied_llama": "model={dim:32,vocab_size:261,weight_tying:true}",
    "bloom": BLOOM,
    "untied_bloom": f"{BLOOM} model.weight_tying=false",
    "gpt2": f"model=gpt2 model={{{SMALL},n_heads:4,multiple_of:1}}",
    "gemma2": f"model=gemma2_2b model={{{SMALL},n_heads:4,n_kv_heads:2,head_dim:16,ffn_dim:48,"
    "sliding_window:9,attention_softcap:1,logit_softcap:2}",
    "qwen2": f"model=qwen2_500m model={{{SMALL},n_heads:4,ffn_dim:48}}",
    "qwen3": f"model=qwen3_600m model={{{SMALL},n_heads:4,n_kv_heads:2,head_dim:8,ffn_dim:48}}",
    "mistral": f"model=mistral_7b model={{{SMALL},n_heads:4,n_kv_heads:2,ffn_dim:48,"
    "sliding_window:20}",
    "phi3": f"model=phi3_mini model={{{SMALL},n_heads:4,ffn_dim:48,rope_fraction:0.5,rope_scaling:"
    "{rope_type:longrope,factor:2,original_max_position_embeddings:40,short_factor:[1,2],"
    "long_factor:[3,4]}}",
    "shortcuts": "model={dim:32,vocab_size:261,value_embedding_every:2,residual_scalars:true,"
    "smear:true,bigram_rows:53,norm_gains:false,embedding_norm:true,qk_norm:head,"
    "activation:relu2,ffn_gated:false}",
    "shared_keys": "model={dim:32,kv_share_factor:2,logit_bias:true,logit_multiplier:0.5}",
}
LOSSES = "balance_loss:0.1,z_loss:0.01"
WITH_EXPERTS = {
    "minimax": "model={dim:32,vocab_size:261,qk_norm:projection,rope_fraction:0.5,"
    "moe:{n_experts:8,top_k:2,expert_dim:24,scoring:sigmoid,selection_bias:true},"
    f"routing:{{{LOSSES},bias_rate:0.01}}}}",
    "deepseek": "model={dim:32,vocab_size:261,n_kv_heads:null,head_dim:12,"
    "mla:{kv_rank:16,query_rank:12,rope_dim:4,value_dim:6},moe:{n_experts:8,top_k:3,expert_dim:13,"
    "n_groups:4,top_groups:2,shared_dim:20,shared_gate:true,first_dense:1},"
    f"routing:{{{LOSSES},capacity_factor:1.1,input_jitter:0.1,logit_noise:0.3}}}}",
    # `starve` gives it a bias under which one expert gets every token.
    "starved": "model={dim:32,vocab_size:261,init_base_std:0.1,"
    "moe:{n_experts:4,top_k:1,expert_dim:16,normalize:false,selection_bias:true}}",
}
PACKED = "data.doc_masking=true data.seq_len=96"
HYBRIDS = {
    "recurrent": f"{PACKED} model={{dim:32,vocab_size:261,n_layers:6,multiple_of:8,"
    "mixers:[gated_deltanet,mamba2,min_gru,min_lstm,hawk,none],"
    "feed_forwards:[true,false,false,false,true,true],"
    "part_options:{min_lstm:{conv_size:4},hawk:{n_heads:3},gated_deltanet:{n_value_heads:8}}}",
    "mamba_groups": "model={dim:32,vocab_size:261,mixers:[mamba2,attention],attention_gate:true,"
    "pre_norms:false,post_norms:true,part_options:{mamba2:{n_groups:2,projection_bias:true}}}",
    "gpt_oss": f"{PACKED} model={{dim:32,vocab_size:261,attention_sinks:true,sliding_window:9,"
    "window_pattern:SF,moe:{n_experts:8,expert_dim:12,biases:true,swiglu_limit:1,n_groups:4,"
    "top_groups:2,group_score:best},routing:{device_balance_loss:0.1,communication_loss:0.1}}",
    "mtp": f"{PACKED} model={{dim:32,vocab_size:261,mtp:{{depth:2,loss_weight:1}},"
    "moe:{n_experts:8,expert_dim:12,selection_bias:true,first_dense:1},"
    f"routing:{{{LOSSES},bias_rate:0.01}}}}",
    "mtp_heads": "model={dim:32,vocab_size:261,mtp:{depth:2,kind:parallel}} data.n_views=4 "
    "data.doc_masking=false",
}


def spelt(layout):
    return [each if "." in each else f"distributed.{each}" for each in layout.split()]


def config_of(folder, model, layout=""):
    name, *changes = model.split()
    settings = ["eval=none", "data.load_async=false", "checkpoint.dump.every=null"]
    settings += [
        "checkpoint.eval.every=null",
        *(MODELS | WITH_EXPERTS | HYBRIDS)[name].split(),
        *changes,
    ]
    rows = 2 if "pp_size" in layout else 8  # each microbatch costs dozens of collectives
    return debug_config(folder, *settings, f"data.batch_size={rows}", *spelt(layout))


def starve(model):
    """Only the model "starved" has four experts."""
    for name, bias in model.named_buffers():
        if name.endswith("selection_bias") and len(bias) == 4:
            bias[1] = 10


@cache
def one_process(model, steps=10):
    with tempfile.TemporaryDirectory() as folder:
        return losses_and_gradients(config_of(folder, model), steps, before=starve)


def _train_each(configs, steps):
    outcomes = []
    for config in configs:
        try:
            outcomes.append(losses_and_gradients(config, steps, before=starve))
        except Exception:
            raise RuntimeError(f"{config.distributed}\n{traceback.format_exc()}") from None
        torch.compiler.reset()
    return outcomes


def assert_all_match_one_process(ranks, cases, folder, steps=10):
    configs = [config_of(folder / str(n), *case) for n, case in enumerate(cases)]
    by_rank = on_ranks(ranks, _train_each, configs, steps)
    for (model, layout), outcomes in zip(cases, zip(*by_rank, strict=True), strict=True):
        losses, gradients = one_process(model, steps)

        def named(message, case=f"{model} under {layout}"):
            return f"{case}: {message}"

        assert {name for _, theirs in outcomes for name in theirs} == gradients.keys()
        for their_losses, theirs in outcomes:  # each rank has its own stages' parameters
            torch.testing.assert_close(their_losses, losses, rtol=0, atol=1e-4, msg=named)
            expected = {name: gradients[name] for name in theirs}
            torch.testing.assert_close(theirs, expected, rtol=0, atol=1e-5, msg=named)
