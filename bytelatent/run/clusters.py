"""Where a run's side jobs go."""

import logging
import os

import torch

from bytelatent.config.schema import RunConfig
from bytelatent.launchers.side_jobs import LocalCluster, SlurmCluster, side_request
from bytelatent.system.gpus import is_emulated
from bytelatent.train.callbacks.evaluations import Cluster

logger = logging.getLogger(__name__)


def evaluation_cluster(config: RunConfig, gpus: int) -> Cluster:
    minutes, unit = config.eval.timeout_minutes, config.eval.generator.tp_size
    return side_cluster(config, "eval", gpus, unit, minutes)


def side_cluster(config: RunConfig, purpose: str, gpus: int, unit: int, minutes: int) -> Cluster:
    # An emulated run keeps its jobs here, since SLURM would spend real GPUs on its empty weights.
    if SlurmCluster.is_reachable() and not is_emulated():
        return SlurmCluster(
            side_request(config.launcher, f"{config.name}-{purpose}", gpus, minutes)
        )
    if "SLURM_JOB_ID" in os.environ:
        logger.warning(
            "sbatch is not on this job's PATH, as in most containers, so the %s job runs on "
            "this node and not in a SLURM job of its own.",
            purpose,
        )
    return LocalCluster.beside_training(gpus, minutes, torch.cuda.device_count(), unit)
