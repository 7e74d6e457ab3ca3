"""Megatron-LM, Megatron-DeepSpeed and MindSpeed-LLM, which share one namespace of flags."""
