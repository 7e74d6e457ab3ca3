"""Ranges and extras. requirements.txt pins the tested set."""

import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent

setup(
    name="bytelatent",
    version=re.findall(r'__version__ = "(.+)"', (ROOT / "bytelatent/__init__.py").read_text())[0],
    description="A research codebase for training language models",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=[*find_packages(include=["bytelatent*", "apps"]), "bytelatent.conf"],
    package_dir={"bytelatent.conf": "conf"},
    package_data={
        "bytelatent": ["py.typed", "reporting/*.html", "emulation/stub/*"],
        "bytelatent.conf": ["**/*.yaml"],
    },
    # A package whose next major release may change what we call is capped below that release.
    install_requires=[
        "datasets>=4,<6",
        "filelock>=3.14",
        "fsspec>=2024.6",
        "huggingface-hub>=0.34,<3",
        "hydra-core>=1.3.2,<1.4",
        "hydra-submitit-launcher>=1.2,<2",
        "jinja2>=3.1.6,<4",
        "joblib>=1.3",
        "lm-eval>=0.4.13,<0.5",
        "matplotlib>=3.8,<4",
        "numpy>=1.26,<3",
        "omegaconf>=2.3,<2.4",
        "orjson>=3.9",
        "pandas>=2.1,<4",
        "protobuf>=4.21.1",
        "psutil>=5.9",
        "pyarrow>=20",
        "pydantic>=2.10,<3",
        "pyyaml>=6",
        "rich>=13",
        "safetensors>=0.4.3,<1",
        "sentencepiece>=0.2,<1",
        "submitit>=1.5.4,<2",  # earlier ones import pkg_resources, which setuptools has dropped
        "tensorboard>=2.16",
        "tiktoken>=0.11,<1",  # earlier ones turn text that spells a special token into that token
        "tokenizers>=0.20,<1",  # 1.0 cannot train a tokenizer
        "torch>=2.11,<2.15",  # the releases that are tried; each one changes its private names
        "xxhash>=3.1",
        "zstandard>=0.22,<1",
    ],
    extras_require={
        "xformers": ["xformers>=0.0.35,<0.0.36"],
        "fla": ["flash-linear-attention>=0.6"],
        "optuna": ["hydra-optuna-sweeper>=1.2,<1.4"],
        "wandb": ["wandb>=0.20"],
        "qlora": ["torchao>=0.18"],
        "float8": ["torchao>=0.18"],
        "dev": [
            "accelerate",
            "azure-ai-ml",
            "build",
            "hydra-optuna-sweeper>=1.2,<1.4",
            "hypothesis",
            "import-linter",
            "ipykernel",
            "mypy",
            "nbclient",
            "pandas-stubs",
            "peft",
            "pytest",
            "pytest-xdist",
            "ruff",
            "torchao>=0.18",
            "transformers>=5",
            "trl",
            "types-PyYAML",
            "uv",
            "wandb",
            "xformers>=0.0.35,<0.0.36",
        ],
    },
)
