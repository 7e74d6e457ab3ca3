# Sourced by the other scripts: makes .venv match requirements.txt, and sets $root and $python.
# BYTELATENT_PYTHON names an interpreter that has the packages already, and skips all that.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${BYTELATENT_PYTHON:-$root/.venv/bin/python}

if [ -z "${BYTELATENT_PYTHON:-}" ] && ! cmp -s "$root/requirements.txt" "$root/.venv/installed.txt"; then
  if ! "${PYTHON:=python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: bytelatent needs Python 3.11 or newer. Name one, as in PYTHON=python3.12 $0" >&2
    exit 2
  fi
  echo "Installing the packages in requirements.txt into $root/.venv. This happens once." >&2
  "$PYTHON" -m venv "$root/.venv"
  "$python" -m pip install --quiet -r "$root/requirements.txt"
  cp "$root/requirements.txt" "$root/.venv/installed.txt"
fi
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
