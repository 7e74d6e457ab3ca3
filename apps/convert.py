"""Turns another trainer's recipe into an experiment file. It never runs a script.

  python -m apps.convert llama_7B.yaml out=llama.yaml
  python -m apps.convert pretrain_qwen.sh out=qwen.yaml init_from=null 'variables={NNODES:2}'
  python -m apps.convert 'pretrain_gpt.py --num-layers 12 ...' out=gpt.yaml

RECIPE is a YAML of Lingua, Automodel or MindSpeed, an AzureML job, or a Megatron or MindSpeed
script or command line. Besides the keys below, it takes the overrides of apps.train, which go into
the file.
"""

from apps._cli import parser_for, run
from bytelatent.convert.conversion import ConvertCommand, convert
from bytelatent.core.errors import UserError


def main() -> None:
    parser = parser_for("convert", __doc__, ConvertCommand)
    parser.usage = "%(prog)s RECIPE out=FILE [key=value ...]"
    arguments = parser.parse_args().overrides
    if not arguments or arguments[0].startswith("out="):
        raise UserError("Name the recipe first: python -m apps.convert RECIPE out=FILE")
    convert(arguments[0], arguments[1:])


if __name__ == "__main__":
    run(main)
