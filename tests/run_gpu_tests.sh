#!/usr/bin/env bash
# Runs the matrix on NCCL, and the CUDA and NVML tests. Arguments go to pytest.
#
# It takes two GPUs. With one, pass --world-size 1.
# INSTEP_ENV names a virtual environment to use instead of the one that is built here.
set -euo pipefail
cd "$(dirname "$0")/.."

env=${INSTEP_ENV:-$(scripts/env.sh dev)}
exec "$env/bin/pytest" --backend nccl -m gpu "$@"
