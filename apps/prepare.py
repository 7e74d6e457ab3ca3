"""Fetches, shuffles, splits and shards a corpus, and makes a tokenizer. Running again resumes.

  python -m apps.prepare 'sources=[my_texts]' 'new_tokenizer={path:my.tiktoken,ranks:32000}'
  python -m apps.prepare 'sources=[dclm]' max_files=600 launcher=slurm launcher.nodes=16
  python -m apps.prepare 'sources=[a.csv]' format=megatron tokenizer.name=hf tokenizer.path=gpt2

With launcher=slurm, launcher.nodes jobs of launcher.cpus_per_gpu cores share the work.
"""

from apps._cli import parser_for, run
from bytelatent.commands.preparing import prepare
from bytelatent.config.commands import PrepareCommand, load_prepare_command


def main() -> None:
    parser = parser_for("prepare", __doc__, PrepareCommand)
    prepare(load_prepare_command(parser.parse_args().overrides))


if __name__ == "__main__":
    run(main)
