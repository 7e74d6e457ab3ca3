"""What it means for a run's updates to be steady, once it has warmed up."""

import inspect
from contextlib import nullcontext

from bytelatent.commands.emulated_updates import emulated_run
from bytelatent.commands.stand_ins import typical_values
from bytelatent.config.compose import load_config
from bytelatent.core.byte_ids import FIRST_BYTE
from bytelatent.data.tokenizers import ByteTokenizer
from bytelatent.emulation.counts import WARMUP_UPDATES
from bytelatent.emulation.events import watch
from bytelatent.emulation.peers import as_rank
from bytelatent.emulation.values import ComputingOnTheHost
from bytelatent.generation.config import GeneratorConfig, Sampling
from bytelatent.generation.scoring import Request
from bytelatent.generation.text_model import TextModel
from bytelatent.models.moe.experts import Experts
from bytelatent.parallel.world import World
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.loading import lay_out, load_decoder
from bytelatent.run.preflight import complete_model
from bytelatent.train.executor import all_to_host

IN_BF16 = ["+scale=tiny", "distributed.model_dtype=bf16", "data.load_async=false"]


def later_updates(folder, overrides, ranks=1, rank=0, updates=3):
    """What the updates after the warm-up ask of the GPU, on the rows of the embedded data."""
    config = load_config([*IN_BF16, f"dump_dir='{folder}/run'", *overrides])
    with emulated_run(config, rank, ranks) as update:
        for _ in range(WARMUP_UPDATES):
            update()
        with watch() as seen:
            for _ in range(updates):
                update()
    return seen


def assert_steady(seen, waits=0, attends=True):
    assert bool(seen.attention) == attends and "math" not in seen.attention
    assert (seen.compilations, seen.cudnn_plans) == (0, 0)
    assert seen.host_syncs == waits, seen.sync_sites


def assert_infers(overrides, ranks=1, **holding):
    """After its first call, a model in bf16 generates and scores other texts as steadily."""
    config = load_config([*IN_BF16, *overrides])
    tokenizer, generator = ByteTokenizer({}), GeneratorConfig(dtype="bf16", **holding)
    stored = Pretrained("", complete_model(config, tokenizer), lambda: lambda tensors: None, None)
    sampling = Sampling(max_new_tokens=4, temperature=1.0)
    if config.model.diffusion:
        sampling = Sampling(max_new_tokens=4, denoising={"steps": 2})

    def infer(model, lengths):
        texts = [[FIRST_BYTE] * length for length in lengths]
        model.go_on(texts, sampling, range(len(texts)))
        if not config.model.diffusion:
            model.score([Request(text, [FIRST_BYTE] * 2) for text in texts])

    with (
        as_rank(0, ranks) if ranks > 1 else nullcontext(),
        ComputingOnTheHost(),
        typical_values(config),
    ):
        world = lay_out(stored, generator, World.join())
        decoder = load_decoder(stored, generator, world)
        model = TextModel(decoder, tokenizer, False, tokenizer.eos_id, generator.max_tokens)
        infer(model, [9, 20])
        with watch() as seen:
            infer(model, [33, 5, 70])
    assert seen.attention and "math" not in seen.attention
    assert (seen.compilations, seen.cudnn_plans) == (0, 0)
    assert any("bf16" in matmul.name for matmul in seen.matmuls)


def waits_for_routing(seen):
    return _waits_in(Experts._compute_at_holders, seen)


def waits_for_scores(seen):
    return _waits_in(all_to_host, seen)


def _waits_in(function, seen):
    lines, first = inspect.getsourcelines(function)
    sites = (f"{inspect.getsourcefile(function)}:{first + n}" for n in range(len(lines)))
    return sum(seen.sync_sites[site] for site in sites)
