"""The size of a job, from the options of the launcher that starts it."""

import re

from bytelatent.convert.megatron.flags import LAUNCH_TABLE
from bytelatent.convert.translation import Request, Translation, Values


def grouped(words: list[str]) -> list[tuple[str, list[str]]]:
    """Each flag with the words after it. What comes before the first has the name ''."""
    groups: list[tuple[str, list[str]]] = [("", [])]
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            groups.append((name.replace("_", "-"), [value] if equals else []))
        else:
            groups[-1][1].append(word)
    return groups


def _slurm_sizes(options: list[str]) -> Values:
    """Under torchrun's names. A job of one task for each node says nothing of its GPUs."""
    patterns = {
        "nnodes": r"(?:--nodes|-N)[= ]?(\d+)",
        "nproc-per-node": r"--(?:gres[= ]gpu:|gpus-per-node[= ]|ntasks-per-node[= ](?!1\b))(\d+)",
    }
    found = {name: re.findall(pattern, " ".join(options)) for name, pattern in patterns.items()}
    return {name: numbers[0] for name, numbers in found.items() if numbers}


def translate(words: list[str], slurm_options: list[str], request: Request) -> Translation:
    flags = {name: values[0] if values else True for name, values in grouped(words)[1:]}
    for name, size in _slurm_sizes(slurm_options).items():
        same = [k for k, ours in LAUNCH_TABLE.copied.items() if ours == LAUNCH_TABLE.copied[name]]
        if not any(str(flags.get(each)).isdecimal() for each in same):
            flags = {k: value for k, value in flags.items() if k not in same} | {name: size}
    sizes = {
        name: str(flags[name]) for name in (*LAUNCH_TABLE.copied, "worker-num") if name in flags
    }
    # The size of the job decides nothing that is learned, so it may stay open.
    open_sizes = [name for name, value in sizes.items() if not value.isdecimal()]
    t = Translation("a launcher", LAUNCH_TABLE, flags | dict.fromkeys(open_sizes), request)
    for name in open_sizes:
        t.skip(f"Only running the script would tell {sizes[name]}.", name)
        if (ours := LAUNCH_TABLE.rules[name].text) not in request.overrides:
            t.notes.append(f"Set {ours}: only running the script would tell --{name}.")
    if "worker-num" in t:  # msrun counts all ranks
        nodes = t.count("worker-num") // t.size("launcher.gpus_per_node")
        t.put("launcher.nodes", max(1, nodes), "worker-num")
    return t
