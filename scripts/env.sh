#!/usr/bin/env bash
# Prints the path of a virtual environment that has this checkout installed, and builds it if need be.
#
#   scripts/env.sh dev|horovod|xla [--only-build]      PYTHON picks the interpreter (default: python3)
#
# Environments live under INSTEP_CACHE (default: ~/.cache/instep), keyed by what is in them.
set -euo pipefail

name=${1:?usage: scripts/env.sh dev|horovod|xla}
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
requirements=$root/requirements/$name.txt
[ -f "$requirements" ] || { echo "There is no environment '$name'. Use dev, horovod or xla." >&2; exit 2; }

digest() { "$python" -c 'import hashlib, sys; print(hashlib.sha256(sys.stdin.buffer.read()).hexdigest()[:12])'; }

recipe=("$requirements" "$root/requirements/test.txt")
[ "$name" != horovod ] || recipe+=("$root/scripts/build_horovod.sh")
key=$({ "$python" -VV; cat "${recipe[@]}"; } | digest)
env=${INSTEP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/instep}/envs/$name-$key

build() {
  echo "Building the $name environment in $env" >&2
  "$python" -m venv --clear "$env"
  if [ "$name" = xla ]; then
    # torch 2.9 brings several GB of CUDA libraries, which uv unpacks far faster than pip.
    "$env/bin/pip" install --quiet uv
    "$env/bin/uv" pip install --quiet --compile-bytecode --python "$env/bin/python" -r "$requirements"
  else
    "$env/bin/pip" install --quiet -r "$requirements"
  fi
  [ "$name" != horovod ] || PYTHON=$env/bin/python "$root/scripts/build_horovod.sh"
  touch "$env/.built"
}
[ -f "$env/.built" ] || build >&2
[ "${2:-}" != --only-build ] || exit 0

checkout="$root $(digest <"$root/pyproject.toml")"
if [ "$(cat "$env/.checkout" 2>/dev/null)" != "$checkout" ]; then
  "$env/bin/pip" install --quiet --no-deps --no-build-isolation --editable "$root" >&2
  echo "$checkout" >"$env/.checkout"
fi
echo "$env"
