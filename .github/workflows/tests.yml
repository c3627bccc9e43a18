name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      # PyPI's torch for Linux brings all of CUDA.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
      - run: .tox/.runner/bin/tox run -e macos

  other-systems:
    strategy:
      fail-fast: false
      matrix:
        system: [windows-2025, macos-15]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install . "tox>=4.11"
      - run: terrazzo targets --check
      - run: terrazzo conform
      - run: python benchmarks/threads.py
      - run: tox run -e example,tests
