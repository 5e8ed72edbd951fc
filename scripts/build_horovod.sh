#!/usr/bin/env bash
# Builds Horovod against the torch of the active Python, and installs it there.
#
#   scripts/build_horovod.sh            PYTHON picks the interpreter (default: python3)
#
# Needs cmake and a C++20 compiler. Horovod's own build variables are passed on, such as
# HOROVOD_GPU_OPERATIONS=NCCL. The wheel is kept under INSTEP_CACHE (default: ~/.cache/instep).
set -euo pipefail

version=0.28.1
sha256=92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0
python=$(command -v "${PYTHON:-python3}")
PATH=$(dirname "$python"):$PATH

export HOROVOD_WITH_PYTORCH=1 HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 HOROVOD_WITH_GLOO=1
[ -n "${HOROVOD_WITH_MPI:-}" ] || export HOROVOD_WITHOUT_MPI=1

# The extension links against one build of torch, so that build is part of the cache key.
key=$("$python" - <<'PY'
import hashlib, os, sys, sysconfig
try:
    import torch
except ImportError:
    sys.exit(f"Horovod is built against torch. Install it first: {sys.executable} -m pip install torch")
options = sorted(item for item in os.environ.items() if item[0].startswith("HOROVOD_"))
digest = hashlib.sha256(repr(options).encode()).hexdigest()[:8]
print(f"torch{torch.__version__}-{sysconfig.get_config_var('SOABI')}-{digest}")
PY
)
wheels=${INSTEP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/instep}/horovod-$version-$key

"$python" -m pip install --quiet wheel 'setuptools<80' cloudpickle psutil pyyaml cffi packaging numpy

if ! compgen -G "$wheels/*.whl" >/dev/null; then
  command -v cmake >/dev/null || { echo "Building Horovod needs cmake on PATH." >&2; exit 1; }
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT

  # pip checks the hash before it runs anything from the archive.
  echo "horovod==$version --hash=sha256:$sha256" >"$work/requirements.txt"
  "$python" -m pip download --quiet --no-deps --no-build-isolation --no-binary :all: \
    --require-hashes -r "$work/requirements.txt" -d "$work"
  tar -xzf "$work/horovod-$version.tar.gz" -C "$work"
  source=$work/horovod-$version

  # Current torch headers need C++20, which the rest of Horovod does not compile under.
  sed -i.bak 's/CMAKE_CXX_STANDARD 14/CMAKE_CXX_STANDARD 17/' "$source/CMakeLists.txt"
  sed -i.bak 's/CMAKE_CXX_STANDARD 14/CMAKE_CXX_STANDARD 20/' "$source/horovod/torch/CMakeLists.txt"
  # Debugging symbols would take much of the time.
  sed -i.bak 's/^project(.*/&\nset(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O2 -DNDEBUG")/' "$source/CMakeLists.txt"
  # CMake 4 refuses projects written for a version before 3.5, as some that Horovod bundles are.
  export CMAKE_POLICY_VERSION_MINIMUM=3.5

  echo "Building Horovod $version. This takes several minutes." >&2
  MAKEFLAGS=-j$(getconf _NPROCESSORS_ONLN) \
    "$python" -m pip wheel --quiet --no-build-isolation --no-deps -w "$work/wheel" "$source"
  mkdir -p "$wheels"
  mv "$work"/wheel/*.whl "$wheels/"
fi

"$python" -m pip install --quiet --force-reinstall --no-deps "$wheels"/*.whl
"$python" -c 'import horovod.torch as hvd; assert hvd.gloo_built()'
echo "Horovod $version is installed." >&2
