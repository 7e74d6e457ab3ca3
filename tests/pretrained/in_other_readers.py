"""Reads exports with transformers 4 and llama.cpp's converter, in the interpreter that has them.

Each line of standard input is a JSON list: a function's name and its arguments. Each is answered
with one line, which is null or the error that the reader raised.
"""

import json
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
import transformers


def run_model(folder, text, result):
    assert transformers.__version__.startswith("4.57")
    [name] = json.loads(Path(folder, "config.json").read_text())["architectures"]
    model, notes = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(notes.values()), notes
    batch = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    with torch.no_grad():
        torch.save((batch.input_ids, model(**batch, use_cache=False).logits), result)


def convert(converter, folder, result):
    sys.argv = [converter, folder, "--outfile", result, "--outtype", "f32"]
    runpy.run_path(converter, run_name="__main__")


if __name__ == "__main__":
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            with redirect_stdout(sys.stderr):
                failure = {"run_model": run_model, "convert": convert}[name](*arguments)
        except (Exception, SystemExit) as error:
            failure = repr(error)
        print(json.dumps(failure), flush=True)
