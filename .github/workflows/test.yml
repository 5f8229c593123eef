name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  quick:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make quick

  exhaustive:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Install Procgen's libraries
        run: sudo apt-get update && sudo apt-get install -y libqt5gui5
      - run: make exhaustive

  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.14"]
        torch: [pinned]
        include:
          - { python: "3.11", torch: "2.11" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Take the oldest torch that is supported
        if: matrix.torch != 'pinned'
        run: sed -i 's/^torch==.*/torch==${{ matrix.torch }}.*/' constraints.txt
      - name: Install Procgen's libraries
        run: sudo apt-get update && sudo apt-get install -y libqt5gui5
      - run: make test

  platforms:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
        python: ["3.11", "3.14"]
    defaults:
      run:
        shell: bash
    env:
      SETTINGS: algo=appo env=cartpole workers=2 eval.episodes=2 run_dir=lightning_logs/ci
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --constraint constraints.txt --editable ".[all]"
      - name: Train with workers
        run: voltrl train ${{ env.SETTINGS }} total_steps=4096
      - name: Continue
        run: |
          voltrl train ${{ env.SETTINGS }} total_steps=8192 | tee output
          grep Continuing output
      - name: Evaluate
        run: voltrl eval lightning_logs/ci --episodes 2 --json
      - run: mypy src
      # Not the whole suite, since its tests of faults use Linux's signals and limits.
      - run: >-
          pytest tests/test_platforms.py tests/objectives tests/policies tests/data
          tests/runs/test_registry.py

  install:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      matrix:
        python: ["3.11", "3.14"]
        source: [wheel, git]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.source == 'wheel'
        run: pip wheel --no-deps --wheel-dir dist . && pip install --no-cache-dir dist/*.whl
      - if: matrix.source == 'git'
        run: pip install --no-cache-dir "git+file://$PWD@$GITHUB_SHA"
      - working-directory: ${{ runner.temp }}
        run: voltrl train algo=appo env=pong total_steps=6000 eval.episodes=1 eval.max_episode_steps=100
