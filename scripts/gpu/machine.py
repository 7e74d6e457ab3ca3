"""A step that records this machine's GPUs, and what its Python lacks."""

import ast
import importlib
import importlib.metadata
import platform
import re
import shutil
import sys
import sysconfig
from pathlib import Path

from bytelatent.core.errors import UserError
from bytelatent.system.host import IMPORT_ROOT, usable_cores
from scripts.gpu.turns import record_findings

OPTIONAL = ("torchtitan", "torchao", "pytest", "pytest-xdist")


def required_packages() -> list[str]:
    """The names in setup.py's `install_requires`."""
    nodes = ast.walk(ast.parse((IMPORT_ROOT / "setup.py").read_text()))
    keywords = {node.arg: node.value for node in nodes if isinstance(node, ast.keyword)}
    requirements = ast.literal_eval(keywords["install_requires"])
    return [re.split(r"[<>=]", requirement)[0] for requirement in requirements]


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def obstacles() -> dict[str, str]:
    """By the name of the step that cannot run here."""
    import torch

    from bytelatent.parallel.float8 import check_float8
    from scripts.bench import titan

    found = {}
    if not titan.is_installed():
        found["torchtitan"] = f"It needs the packages of: {titan.INSTALL}"
    try:
        check_float8(torch.device("cuda"))
    except UserError as error:
        found["float8"] = str(error)
    if not version_of("pytest"):
        found["tests"] = "They need pytest."
    return found


def main() -> None:
    versions = {name: version_of(name) for name in (*required_packages(), *OPTIONAL)}
    lacking = [name for name, version in versions.items() if version is None]
    if not (shutil.which("g++") or shutil.which("clang++")):
        lacking.append("a C++ compiler")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        lacking.append("Python's C headers")
    try:
        import torch

        importlib.import_module("bytelatent.run.trainer")
    except ImportError as error:
        sys.exit(
            f"{sys.executable} cannot import the trainer: {error}.\n"
            f"It lacks: {', '.join(lacking) or 'none of the packages in setup.py'}.\n"
            "Name a folder of wheels with --wheels, or another Python in BYTELATENT_PYTHON."
        )
    if not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} of {sys.executable} sees no GPU. This needs a GPU and a "
            "CUDA build of torch. With such a build alone, rehearse it with --emulate."
        )
    record_findings(
        {
            "gpu": torch.cuda.get_device_name(),
            "gpus": torch.cuda.device_count(),
            "cores": usable_cores(),
            "python": platform.python_version(),
            "torch": torch.__version__,
            "versions": versions,
            "lacking": lacking,
            "obstacles": obstacles(),
        }
    )


if __name__ == "__main__":
    main()
