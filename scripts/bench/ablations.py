"""What each part of fast_lm gains and costs: python -m scripts.bench.ablations DATA_DIR

Each row is the recipe with one change and its rates as they are, against the recipe on the same
seeds. The model is not compiled, since each change would compile it again.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from scripts.bench.convergence import SEEDS, SIZES, STEPS
from scripts.bench.learners import Task, train_ours, write_corpus

CHANGES = {
    "SwiGLU for ReLU²": "model.activation=silu model.ffn_gated=true",
    "Norms with gains": "model.norm_gains=true",
    "No value embeddings": "model.value_embedding_every=null",
    "No residual scalars": "model.residual_scalars=false",
    "No smear": "model.smear=false",
    "No bigrams": "model.bigram_rows=null",
    "Random output projections": "model.init_zero_outputs=false",
    "AdamW for the tables": "optim.roles.embedding={optimizer:null,lr_ratio:6,epsilon:null}",
    "One rate for all of AdamW, tables too": "optim.roles.vector.lr_ratio=1 "
    "optim.roles.other.lr_ratio=1 optim.roles.embedding={optimizer:null,lr_ratio:1,epsilon:null}",
    "Jordan's five iterations": "optim.muon={coefficients:jordan,iterations:5}",
    "No NorMuon": "optim.muon.neuron_beta=null",
    "Plain, constant decay": "optim.muon={cautious_decay:false,decay_schedule:constant}",
    "A constant momentum of 0.95": "optim.muon={momentum:0.95,momentum_start:null,"
    "momentum_warmup:400,momentum_end:null}",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds megatron/")
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as folder:
        write_corpus("web", data, Path(folder, "web"))
        task = Task(Path(folder, "web"), *SIZES["3x128"])
        # All changes take turns within a seed, since a machine's speed drifts.
        outcomes = {
            (name, seed): train_ours(task, STEPS, seed, f"distributed.compile=false {keys}".split())
            for seed in SEEDS
            for name, keys in {"": "", **CHANGES}.items()
        }
    recipe = [outcomes["", seed] for seed in SEEDS]
    print("The recipe:", "; ".join(f"{loss:.3f} in {seconds:.1f} s" for loss, seconds in recipe))
    print("\n| Change | Loss, mean (range) | Time, median (range) |\n| --- | --- | --- |")
    for name in CHANGES:
        pairs = [(outcomes[name, seed], outcomes["", seed]) for seed in SEEDS]
        losses = sorted(changed.loss - usual.loss for changed, usual in pairs)
        times = sorted(changed.seconds / usual.seconds for changed, usual in pairs)
        print(
            f"| {name} | {statistics.mean(losses):+.3f} ({losses[0]:+.3f} to {losses[-1]:+.3f}) "
            f"| {statistics.median(times):.2f}x ({times[0]:.2f}-{times[-1]:.2f}) |"
        )


if __name__ == "__main__":
    main()
