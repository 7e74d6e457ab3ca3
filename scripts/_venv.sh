# Sourced by the other scripts: makes .venv match requirements.txt, and sets $root and $python.
# A script may first set $venv to another folder, and $requirements to another list.
# BYTELATENT_PYTHON names an interpreter that has the packages already, and skips all that.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${venv:-$root/.venv}
requirements=${requirements:-$(cat "$root/requirements.txt")}
python=${BYTELATENT_PYTHON:-$venv/bin/python}

if [ -z "${BYTELATENT_PYTHON:-}" ] && ! cmp -s - "$venv/installed.txt" <<<"$requirements"; then
  if ! "${PYTHON:=python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: bytelatent needs Python 3.11 or newer. Name one, as in PYTHON=python3.12 $0" >&2
    exit 2
  fi
  echo "Installing the packages in requirements.txt into $venv. This happens once." >&2
  "$PYTHON" -m venv "$venv"
  echo "$requirements" >"$venv/wanted.txt"
  "$python" -m pip install --quiet -r "$venv/wanted.txt"
  mv "$venv/wanted.txt" "$venv/installed.txt"
fi
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
