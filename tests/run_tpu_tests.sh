#!/usr/bin/env bash
# Runs the matrix on XLA. Arguments go to pytest.
#
#   tests/run_tpu_tests.sh                        on 2 and on 3 CPU replicas
#   NUM_TPU_WORKERS=4 tests/run_tpu_tests.sh      on 4 CPU replicas
#   NUM_TPU_WORKERS=4 tests/run_tpu_tests.sh --tpu    on the 4 devices of this TPU host
#
# INSTEP_ENV names a virtual environment to use instead of the one that is built here.
set -euo pipefail
cd "$(dirname "$0")/.."

export PJRT_DEVICE=CPU
if [ "${1:-}" = --tpu ]; then
  shift
  export PJRT_DEVICE=TPU
  : "${NUM_TPU_WORKERS:?must be the number of devices on this TPU host}"
  : "${INSTEP_ENV:?must be an environment that has instep, requirements/xla.txt and torch-xla[tpu]}"
fi
env=${INSTEP_ENV:-$(scripts/env.sh xla)}
exec "$env/bin/pytest" --backend xla ${NUM_TPU_WORKERS:+--world-size "$NUM_TPU_WORKERS"} -m tpu "$@"
