name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install Procgen's libraries
        run: sudo apt-get update && sudo apt-get install -y libqt5gui5
      - run: make test
        env:
          # torch's CUDA libraries would fill the runner's disk if they were also cached.
          PIP_NO_CACHE_DIR: "1"

  install:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      matrix:
        python: ["3.11", "3.12"]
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
