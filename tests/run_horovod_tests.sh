#!/usr/bin/env bash
# Runs the matrix on Horovod, which is built first if need be. Arguments go to pytest.
#
# INSTEP_ENV names a virtual environment to use instead of the one that is built here.
set -euo pipefail
cd "$(dirname "$0")/.."

env=${INSTEP_ENV:-$(scripts/env.sh horovod)}
exec "$env/bin/pytest" --backend horovod -m horovod "$@"
