name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # The real systems, of which .ci/run emulates two and lacks one.
  cpu:
    if: github.event_name != 'schedule'
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
        python: ["3.11", "3.15"]
        include:
          - { os: ubuntu-latest, python: "3.14t" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install ".[test]"
      - run: python examples/train_digits.py
      - run: pytest -n auto --require=examples -m "slow or not slow"

  everything:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    container: python:3.11-bookworm # Debian, as root
    timeout-minutes: 50
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: git config --global --add safe.directory '*' && .ci/run

  # Each week, so that a change in Numba is known before it is released.
  numba-prerelease:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - run: pip install ".[test]" && pip install --upgrade --pre numba llvmlite
      - run: python -m numba_optim info
      - run: pytest -n auto --require=examples -m "slow or not slow"

  # A report and not a gate: shared runners are too noisy to fail a change on.
  speed:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    defaults:
      run:
        working-directory: asv_bench
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install asv virtualenv && asv machine --yes
      - name: Compare with the base branch
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: |
          asv continuous --factor 1.2 --interleave-rounds "$BASE" HEAD || true
          asv compare --factor 1.2 --split "$BASE" HEAD >>"$GITHUB_STEP_SUMMARY"
