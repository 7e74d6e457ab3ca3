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
    package_data={"bytelatent": ["py.typed"], "bytelatent.conf": ["**/*.yaml"]},
    install_requires=[
        "datasets>=4",
        "filelock>=3.13",
        "fsspec>=2024.6",
        "huggingface-hub>=0.34",
        "hydra-core>=1.3.2,<1.4",
        "hydra-submitit-launcher>=1.2",
        "jinja2>=3.1.6",
        "joblib>=1.3",
        "lm-eval>=0.4.13,<0.5",
        "matplotlib>=3.8",
        "numpy>=1.26",
        "omegaconf>=2.3,<2.4",
        "orjson>=3.9",
        "pandas>=2.1",
        "protobuf>=4",
        "psutil>=5.9",
        "pyarrow>=15",
        "pydantic>=2.8,<3",
        "pyyaml>=6",
        "rich>=13",
        "safetensors>=0.4.3",
        "sentencepiece>=0.2",
        "submitit>=1.5.2",
        "tiktoken>=0.9",
        "tokenizers>=0.20",
        "torch>=2.11",
        "xxhash>=3",
        "zstandard>=0.22",
    ],
    extras_require={
        "xformers": ["xformers>=0.0.35,<0.0.36"],
        "qlora": ["torchao>=0.18"],
        "float8": ["torchao>=0.18"],
        "dev": [
            "accelerate",
            "azure-ai-ml",
            "build",
            "hypothesis",
            "import-linter",
            "mypy",
            "pandas-stubs",
            "peft",
            "pytest",
            "pytest-xdist",
            "ruff",
            "torchao>=0.18",
            "transformers>=5",
            "trl",
            "types-PyYAML",
            "xformers>=0.0.35,<0.0.36",
        ],
    },
)
