#!/usr/bin/env bash
# Make a virtual environment with CUDA or CPU builds to suit this machine.
# Usage: [VERSIONS=oldest|newest] tools/make_venv.sh DIRECTORY UV_PIP_INSTALL_ARGUMENTS...
# If .venv-python-VERSION holds the Python that is needed, that one is used.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$1
shift

uv=$root/.venv-uv/bin/uv
if [ ! -x "$uv" ]; then
  python3 -m venv "$root/.venv-uv"
  "$root/.venv-uv/bin/python" -m pip install --quiet uv
fi

python=$(cat "$root/.python-version")
if [ -n "${VERSIONS:-}" ]; then
  pins=$root/tools/versions/$VERSIONS.txt
  [ -f "$pins" ] || { echo "VERSIONS must be oldest or newest, got $VERSIONS" >&2; exit 2; }
  python=$(sed -n 's/^# python //p' "$pins")
  set -- "$@" --constraints "$pins"
fi
prefix=$root/.venv-python-$python
if [ -x "$prefix/bin/python" ] || prefix=$(pyenv prefix "$python" 2>/dev/null); then
  python=$prefix/bin/python
fi
"$uv" venv --quiet --clear --python "$python" "$venv"
install() { "$uv" pip install --quiet --python "$venv" "$@"; }

echo "Installing into $venv"
torch=cpu cuda=
if driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null); then
  torch=auto cuda=$([ "${driver%%.*}" -ge 580 ] && echo 13 || echo 12)
fi
# PyTorch's own index has the build for this machine. PyPI's is larger, but also runs without a GPU.
UV_HTTP_RETRIES=0 install --torch-backend "$torch" "$@" 2>/dev/null || install "$@"

if jax=$("$venv/bin/python" -c 'from importlib.metadata import version as v; print(v("jax"))' 2>/dev/null); then
  if [ -n "$cuda" ]; then
    install "jax[cuda$cuda]==$jax"
  elif [ -n "${LOWER_FOR_CUDA:-}" ] && [ "$(uname)" = Linux ]; then
    install --no-deps "jax-cuda13-plugin==$jax" # enough to compile for a GPU, without its libraries
  fi
fi

# Reuse the bytecode that the tests' environment has compiled. Python checks it against each source.
"$venv/bin/python" - "$root/.venv-test" <<'END'
import contextlib, os, shutil, sys, sysconfig

target = sysconfig.get_path("purelib")
source = os.path.join(sys.argv[1], os.path.relpath(target, sys.prefix))
for directory, children, _ in os.walk(source) if source != target else ():
    twin = os.path.join(target, os.path.relpath(directory, source))
    if not os.path.isdir(twin):
        children.clear()
    elif "__pycache__" in children:
        children.remove("__pycache__")
        with contextlib.suppress(OSError):  # running tests may be replacing a file
            shutil.copytree(f"{directory}/__pycache__", f"{twin}/__pycache__", dirs_exist_ok=True)
END
