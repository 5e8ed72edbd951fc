name: gpu

# It needs a runner of your own with two GPUs, so it starts only by hand.
on: workflow_dispatch

permissions:
  contents: read

jobs:
  gpu:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/setup
        with:
          environment: dev
      - run: tests/run_gpu_tests.sh
