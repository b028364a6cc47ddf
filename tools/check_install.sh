#!/usr/bin/env bash
# Install each extra alone, from a wheel and from a git URL, and run it outside the checkout.
# The git URL installs the last commit, and the wheel the working tree.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
uv=$root/.venv-uv/bin/uv
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
# The environments compile the same programs.
export JAX_COMPILATION_CACHE_DIR=$scratch/jax_cache JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0

for extra in jax flax torch hf; do
  "$root/tools/make_venv.sh" "$extra" "twinact[$extra] @ git+file://$root"
  "$extra/bin/python" -I "$root/tools/check_wheel.py" "$extra" git
done

# The environments are reused, since compiling the frameworks' bytecode takes most of the time.
"$uv" build --quiet --wheel --out-dir . "$root"
for extra in jax flax torch hf; do
  "$uv" pip install --quiet --python "$extra" --reinstall-package twinact "$(echo ./*.whl)[$extra]"
  "$extra/bin/python" -I "$root/tools/check_wheel.py" "$extra" wheel
done
