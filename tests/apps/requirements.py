"""What setup.py asks for."""

import ast

from packaging.requirements import Requirement

from tests.helpers import ROOT


def install_requires():
    nodes = ast.walk(ast.parse((ROOT / "setup.py").read_text()))
    [listed] = [node.value for node in nodes if getattr(node, "arg", "") == "install_requires"]
    return [Requirement(line) for line in ast.literal_eval(listed)]
