"""Tab completion for apps.train. Hydra finds the words; its own script knows no `python -m`."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from unittest.mock import patch

from bytelatent.config.hydra_session import PRIMARY, hydra_session
from bytelatent.core.errors import UserError

_SCRIPTS = {
    # zsh runs it too, after `autoload -U +X bashcompinit && bashcompinit`.
    "install": """\
_bytelatent_complete() {
  local line=${COMP_LINE:0:COMP_POINT}
  [[ $line == *apps.train\\ * ]] || return 0
  local word=${line##* } python=${line%% *} choice
  # bash completes only what follows an equals sign.
  local typed=${word%"${word##*=}"}
  COMPREPLY=()
  while read -r choice; do
    COMPREPLY+=("${choice#"$typed"}")
  done < <(COMP_LINE=$line "$python" -m apps.train -sc query=bash 2>/dev/null | tr ' ' '\\n')
  compopt -o nospace 2>/dev/null
  return 0
}
complete -o default -F _bytelatent_complete python python3""",
    "uninstall": "complete -r python python3; unset -f _bytelatent_complete",
}


def shell_completion(arguments: Sequence[str]) -> None:
    action, _, shell = "".join(arguments).partition("=")
    if action not in (*_SCRIPTS, "query") or shell not in ("bash", "zsh"):
        raise UserError(
            'Completion is for bash and zsh: eval "$(python -m apps.train -sc install=bash)"'
        )
    if action in _SCRIPTS:
        print(_SCRIPTS[action])
        return
    words = re.sub(r"^.*?\btrain(\.py)?( +|$)", "", os.environ.get("COMP_LINE", ""))
    # A line that is half typed may not compose, and then there is nothing to offer.
    with (
        patch.dict(os.environ, COMP_LINE=f"train {words}"),
        suppress(UserError),
        hydra_session() as app,
    ):
        app.shell_completion(PRIMARY, [f"query={shell}"])
