name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  INSTEP_TESTS_MUST_RUN: "1"

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/setup
        with:
          environment: dev
      - run: make lint

  docs:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/setup
        with:
          environment: dev
      - run: make docs

  unit:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # The oldest and the newest Python that torch supports.
        python: ["3.10", "3.14"]
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/setup
        with:
          environment: dev
          python: ${{ matrix.python }}
      - run: .ci/install-packages
      - run: make test-unit

  hosts:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/setup
        with:
          environment: dev
      - run: .ci/install-packages
      # Ubuntu lets only root make network namespaces. The environment is built first, as the cache's owner.
      - run: sudo INSTEP_TESTS_MUST_RUN=1 "$(scripts/env.sh dev)/bin/pytest" -m hosts tests/hosts

  packaging:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/setup
        with:
          environment: dev
      - run: make test-package

  horovod:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/setup
        with:
          environment: horovod
      - run: make test-horovod

  tpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/setup
        with:
          environment: xla
      - run: tests/run_tpu_tests.sh
