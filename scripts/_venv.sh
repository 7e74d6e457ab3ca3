# Sourced by the other scripts: installs requirements.txt into .venv, and sets $root and $python.
# A script may first set $venv to another folder, and $requirements to another list. With
# $compiles_on_import, Python compiles only the modules that are used, which is far from all.
# BYTELATENT_PYTHON names an interpreter that has the packages already, and skips all that.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${venv:-$root/.venv}
requirements=${requirements:-$(cat "$root/requirements.txt")}
python=${BYTELATENT_PYTHON:-$venv/bin/python}

is_installed() {
  [ -f "$venv/installed.txt" ] && ! grep -qvxFf "$venv/installed.txt" <<<"$requirements"
}

# A cluster's login node has no GPU, but the jobs that use this environment do.
torch_build() {
  if [ -n "${TORCH_BUILD:-}" ]; then
    echo "$TORCH_BUILD"
  elif command -v nvidia-smi >/dev/null || command -v sbatch >/dev/null; then
    echo cuda
  else
    echo cpu
  fi
}

pip_install() {
  "$python" -m pip install --no-compile "$@" >>"$venv/install.log" 2>&1
}

# PyPI's torch brings gigabytes of CUDA. The CPU build comes from pip's own sources if they have it.
install_cpu_torch() {
  local wanted
  wanted=$(grep '^torch==' <<<"$requirements")+cpu
  pip_install --no-deps "$wanted" ||
    pip_install --no-deps --retries 1 --timeout 10 --index-url https://download.pytorch.org/whl/cpu "$wanted" ||
    echo "Found no CPU build of torch, so it will be PyPI's, which is larger." >&2
}

install_packages() {
  "$PYTHON" -m venv "$venv" || return
  echo "$requirements" >"$venv/wanted.txt"
  : >"$venv/install.log"
  # An environment that has CUDA keeps it, even where it is updated from a machine without a GPU.
  if [ "$(torch_build)" = cpu ] && ! compgen -G "$venv/lib/*/site-packages/nvidia" >/dev/null; then
    install_cpu_torch
  fi
  if ! pip_install -r "$venv/wanted.txt"; then
    tail -n 15 "$venv/install.log" >&2
    echo "error: pip failed. All that it printed is in $venv/install.log." >&2
    return 1
  fi
  if [ -z "${compiles_on_import:-}" ]; then
    # Unlike pip, this uses all cores. Some packages ship files that are not meant to compile.
    echo "Compiling the packages" >>"$venv/install.log"
    "$python" -W ignore -m compileall -qq -j 0 "$venv/lib" || true
  fi
  mv "$venv/wanted.txt" "$venv/installed.txt"
}

# Runs until it is ended, or until this script is gone.
report_progress() {
  while sleep 1 && kill -0 $$ 2>/dev/null; do
    if ((++waited % 8 == 0)); then
      echo "  $waited s: $(tail -n 1 "$venv/install.log" 2>/dev/null | cut -c 1-80)" >&2
    fi
  done
}

if [ -z "${BYTELATENT_PYTHON:-}" ] && ! is_installed; then
  if ! "${PYTHON:=python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: bytelatent needs Python 3.11 or newer. Name one, as in PYTHON=python3.12 $0" >&2
    exit 2
  fi
  if [[ $(torch_build) != @(cpu|cuda) ]]; then
    echo "error: TORCH_BUILD is cpu or cuda, and not $TORCH_BUILD." >&2
    exit 2
  fi
  echo "Installing $(grep -c == <<<"$requirements") packages into $venv, for $(torch_build). This happens once." >&2
  waited=0 status=0
  report_progress &
  reporter=$!
  install_packages || status=$?
  kill $reporter
  [ $status = 0 ] || exit $status
fi
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
