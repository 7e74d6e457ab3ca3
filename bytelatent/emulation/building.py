"""Builds the stub that takes the place of NVIDIA's libraries, and the environment that loads it."""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from filelock import FileLock

from bytelatent.core.errors import UserError
from bytelatent.system.files import cache_dir
from bytelatent.system.gpus import EMULATED_GPU

_SOURCES = Path(__file__).with_name("stub")
_LIBRARY = "libcuda.so.1"
# Triton links against the first of these, and torch opens the second to count the cards.
_OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1")

_CALLERS = ("torch_cuda", "c10_cuda", "torch_python", "torch_cpu", "caffe2_nvrtc")
_NVIDIAS = re.compile(r"__cuda|cuda[A-Z]|cu[A-Z]|cublas|cudnn|nccl|nvml")
# These need no card, so the real libraries answer them.
_LEFT_REAL = re.compile(
    r"GetError(String|Name)|GetLastError|Get(Cudart)?Version|GetProperty|StatusString"
    r"|cuGetProcAddress"
)
# torch looks these up by name, so no library lists them among its imports.
_LOOKED_UP = (
    "nvmlInit",
    "nvmlInit_v2",
    "nvmlDeviceGetHandleByPciBusId_v2",
    "nvmlDeviceGetNvLinkRemoteDeviceType",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2",
    "nvmlDeviceGetGpuFabricInfoV",
)


def emulating_environment(card: str = "H100", memory_bytes: int | None = None) -> dict[str, str]:
    """The variables under which a new process of this Python sees one emulated H100 or A100."""
    folder = _built_stub()
    # What is autotuned or cached without timings and values must never reach a real run.
    caches = cache_dir("emulated")
    variables = {
        EMULATED_GPU: card,
        "CUDA_VISIBLE_DEVICES": "0",
        "LD_PRELOAD": _put_first(folder / _LIBRARY, "LD_PRELOAD"),
        "LD_LIBRARY_PATH": _put_first(folder, "LD_LIBRARY_PATH"),
        "TRITON_LIBCUDA_PATH": str(folder),
        "BYTELATENT_CACHE": str(caches),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "PYTORCH_KERNEL_CACHE_PATH": str(caches),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    if memory_bytes is not None:
        variables["BYTELATENT_EMULATED_BYTES"] = str(memory_bytes)
    return os.environ | variables


def _put_first(path: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))


def _built_stub() -> Path:
    """Its folder in the cache. It is built once for each install of torch."""
    torch, triton = _package_folder("torch"), _package_folder("triton")
    if not (torch and triton and (torch / "lib/libtorch_cuda.so").exists()):
        raise UserError(
            "The emulated GPU needs a CUDA build of torch, with its Triton, and this Python has "
            f"torch {importlib.metadata.version('torch')}. No GPU or driver is needed: install "
            "such a build, as `pip install torch` does on Linux, in an environment of its own."
        )
    compiler = _find_compiler()
    digest = hashlib.sha256(f"{torch} {importlib.metadata.version('torch')}".encode())
    for source in [Path(__file__), *sorted(_SOURCES.iterdir())]:
        digest.update(source.read_bytes())
    folder = cache_dir("emulator") / digest.hexdigest()[:16]
    if re.search(r"[\s:]", str(folder)):
        raise UserError(
            f"Linux cannot preload a library from {folder}, which has a space or a colon. "
            "Set BYTELATENT_CACHE to a folder without them."
        )
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                _build(compiler, torch, triton, Path(scratch)).rename(folder)
    return folder


def _package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def _find_compiler() -> str:
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    compiler = next(filter(None, map(shutil.which, names)), None)
    if compiler is None or shutil.which("nm") is None:
        raise UserError(
            f"The emulated GPU needs a C++ compiler ({' or '.join(names)}) and binutils' nm. "
            "Install them, load their module, or name a compiler in CXX."
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise UserError("The emulated GPU needs Python's C headers. Install python3-dev.")
    return compiler


def _build(compiler: str, torch: Path, triton: Path, scratch: Path) -> Path:
    """Returns a new folder in `scratch` that holds the library under all of its names."""
    # The headers of the runtime that torch was built for come first, since its structs differ by
    # version. Triton has the rest of them.
    headers = [
        *sorted(path.parent for path in torch.parent.glob("nvidia/*/include/cuda_runtime_api.h")),
        triton / "backends/nvidia/include",
    ]
    options = ["-std=c++17", "-fPIC", "-w", *(f"-I{folder}" for folder in headers)]
    _run([compiler, *options, "-c", *sorted(_SOURCES.glob("*.cpp"))], scratch)
    objects = sorted(scratch.glob("*.o"))

    cuda_header = next(path / "cuda.h" for path in headers if (path / "cuda.h").exists())
    missing = _missing_functions(torch, cuda_header, _symbols("--defined-only", *objects))
    definitions = (f'extern "C" int {name}() {{ return 0; }}\n' for name in missing)
    (scratch / "rest.cpp").write_text("".join(definitions))

    built = scratch / "built"
    built.mkdir()
    linking = ["-shared", "-Wl,-Bsymbolic", f"-Wl,-soname,{_LIBRARY}", f"-o{built / _LIBRARY}"]
    _run([compiler, *options, *objects, "rest.cpp", *linking, "-ldl"], scratch)
    for name in _OTHER_NAMES:
        (built / name).symlink_to(_LIBRARY)
    return built


def _missing_functions(torch: Path, cuda_header: Path, written: set[str]) -> list[str]:
    """What torch or Triton may call and the sources lack. Each of them only has to succeed."""
    callers = [torch / f"lib/lib{name}.so" for name in _CALLERS]
    imported = _symbols("--dynamic", "--undefined-only", *filter(Path.exists, callers))
    driver = set(re.findall(r"CUDAAPI (cu\w+)", cuda_header.read_text()))
    # An empty second version of a function would be taken in place of the first that is written.
    second_versions = {f"{name}_v2" for name in driver - written}
    wanted = imported | driver | second_versions | set(_LOOKED_UP)
    return sorted(
        name for name in wanted - written if _NVIDIAS.match(name) and not _LEFT_REAL.search(name)
    )


def _symbols(*arguments: str | Path) -> set[str]:
    """The names that nm lists, without their versions."""
    lines = _run(["nm", "--portability", *arguments]).splitlines()
    return {line.split()[0].partition("@")[0] for line in lines if line}


def _run(command: list[str | Path], folder: Path | None = None) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise UserError(
            f"Could not build the emulated GPU, which needs C++17 and torch for CUDA 12 or 13. "
            f"{command[0]} says:\n{done.stderr[-2000:]}"
        )
    return done.stdout
