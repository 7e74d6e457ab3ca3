"""An AzureML command job around a Megatron command."""

import re
import shlex
from pathlib import PurePosixPath
from typing import Any, get_args

from bytelatent.convert.megatron.command import translate as translate_command
from bytelatent.convert.tables import Table
from bytelatent.convert.translation import Request, Translation
from bytelatent.core.nested import leaves
from bytelatent.launchers.config import MountedKey

TABLE = Table(
    copied={
        "compute": "launcher.compute",
        "resources.instance_count": "launcher.nodes",
        "distribution.process_count_per_instance": "launcher.gpus_per_node",
    },
    derived={"launcher.environment": "environment", "launcher.name": "command"},
    idle={
        "It describes the job to AzureML, and the launcher writes its own.": """$schema name code
            display_name experiment_name description tags.* properties.* resources.* services.*
            limits.* identity.* queue_settings.* distribution.type""",
        "Variables suit a site or a trainer. launcher.env takes those that you need.": (
            "environment_variables.*"
        ),
        "The command does not use it.": "inputs.* outputs.*",
    },
    unsupported={"Only command jobs are converted.": "type=command"},
)
_REFERENCE = re.compile(r"\$\{\{\s*((?:inputs|outputs)\.[\w-]+)\s*\}\}")


def translate(recipe: dict[Any, Any], request: Request) -> Translation:
    mounts = [key for key in leaves(recipe) if key.startswith(("inputs.", "outputs."))]
    whole = ["environment", *(".".join(key.split(".")[:2]) for key in mounts)]
    job = Translation("an AzureML job", TABLE, leaves(recipe, whole), request)
    job.put("launcher.name", "azureml", "command")
    if isinstance(job.theirs.get("environment"), dict):
        job.skip("launcher.environment takes the name of a registered one.", "environment")
    elif "environment" in job:
        job.copy("launcher.environment", "environment")
        job.notes.append("launcher.environment must have the packages in requirements.txt.")

    def resolved(reference: re.Match[str]) -> str:
        value = job.theirs.get(reference[1])
        if isinstance(value, dict):
            value = value.get("path", value.get("default"))
        job.skip("Its value is put into the command.", reference[1])
        return reference[0] if value is None else shlex.quote(str(value))

    variables = {
        key.partition(".")[2]: str(value)
        for key, value in job.theirs.items()
        if key.startswith("environment_variables.")
    }
    command = _REFERENCE.sub(resolved, job.text("command"))
    # AzureML joins the lines of a command.
    command = re.sub(r"\\?\n(?=\s*--)", " ", command)
    variables |= request.variables
    t = translate_command(command, Request(request.overrides, request.ignore, variables), job)
    t.kind = "an AzureML job"
    _mount(t)
    return t


def _mount(t: Translation) -> None:
    """The job gets such a path as a mount. Elsewhere, a folder in data/ stands in for it."""
    for key in get_args(MountedKey):
        if re.match(r"azureml:|https://|wasbs://|abfss://", path := str(t.ours.get(key))):
            t.ours["launcher.inputs"] = t.ours.get("launcher.inputs", {}) | {key: path}
            t.ours[key] = f"data/{PurePosixPath(path).name}"
