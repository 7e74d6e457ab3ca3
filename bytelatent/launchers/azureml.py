"""Writes an AzureML command job. Submitting it is left to `az`."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import yaml

from bytelatent.launchers.config import AzureLauncher
from bytelatent.launchers.snapshot import snapshot
from bytelatent.system.files import write_file
from bytelatent.system.mounts import DATA_ADDRESS, DATA_MOUNT

_SCHEMA = "https://azuremlschemas.azureedge.net/latest/commandJob.schema.json"
# By default a mount keeps a file's attributes for ever, and so misses what other nodes write.
_MOUNT_SETTINGS = {"DATASET_MOUNT_ATTRIBUTE_CACHE_TTL": "1000"}  # milliseconds


@dataclass(frozen=True)
class JobFile:
    log: Path
    """The file itself: Azure keeps the job's output."""
    id = None
    state = "WRITTEN"

    @property
    def command(self) -> str:
        return shlex.join(["az", "ml", "job", "create", "--file", str(self.log)])

    def is_done(self) -> bool:
        return True

    def cancel(self) -> None:
        """Nothing was submitted from here."""


def write_job(
    launcher: AzureLauncher, name: str, dump_dir: str, files: Mapping[str, bytes], folder: Path
) -> JobFile:
    """`files` travel beside the code. run.yaml is one, so no user's text enters the command."""
    code = snapshot(folder / "code", files)
    inputs, overrides = {}, ["dump_dir=${{outputs.run}}"]
    for key, path in launcher.inputs.items():
        is_file = key == "data.tokenizer.path" and not path.endswith("/")
        mount = key.replace(".", "_")
        inputs[mount] = {
            "type": "uri_file" if is_file else "uri_folder",
            "mode": "ro_mount",
            "path": path,
        }
        overrides.append(f"{key}=${{{{inputs.{mount}}}}}")
    # The same at each submission, so that a second one resumes the first.
    root, run = launcher.output.rstrip("/"), PurePosixPath(dump_dir.lstrip("/")).parts
    outputs = {"run": "/".join([root, *run])}
    variables = {"LOCAL_WORLD_SIZE": str(launcher.ranks_per_node), **_MOUNT_SETTINGS}

    # AzureML fills in a mount's path in the command only, not in the job's variables.
    exports = []
    if "BYTELATENT_CACHE" not in launcher.env:
        # A mount's locks hold on one node only, so no two nodes or runs may write one cache.
        outputs["cache"] = "/".join([root, ".cache", *run])
        exports.append("export BYTELATENT_CACHE='${{outputs.cache}}'/node$NODE_RANK")
    if "data.root_dir" in launcher.inputs:
        variables[DATA_ADDRESS] = launcher.inputs["data.root_dir"]
        exports.append(f"export {DATA_MOUNT}=" + "'${{inputs.data_root_dir}}'")
    train = shlex.join(["python", "-m", "apps.train", "+experiment=run.yaml", *overrides])
    job = {
        "$schema": _SCHEMA,
        "display_name": name,
        "experiment_name": re.sub(r"[^A-Za-z0-9_-]", "_", name),
        "command": " && ".join([*exports, train]),
        "code": str(code.relative_to(folder)),
        "environment": launcher.environment,
        "environment_variables": variables | launcher.env,
        "inputs": inputs,
        "outputs": {
            mount: {"type": "uri_folder", "mode": "rw_mount", "path": path}
            for mount, path in outputs.items()
        },
        "compute": launcher.compute,
        "distribution": {"type": "pytorch", "process_count_per_instance": launcher.ranks_per_node},
        "resources": {"instance_count": launcher.nodes},
    }
    write_file(folder / "azureml.yaml", yaml.safe_dump(job, sort_keys=False, width=1000))
    return JobFile(folder / "azureml.yaml")
