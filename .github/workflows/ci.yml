name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      CHROMIUM: /usr/bin/google-chrome
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-node@v6
        with:
          node-version: 26
      # The browser tests would skip without it.
      - run: '"$CHROMIUM" --version'
      - run: make ${{ github.event_name == 'schedule' && 'test-all' || 'test' }}

  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        resolution: [highest]
        include:
          - os: ubuntu-latest
            resolution: lowest-direct
    runs-on: ${{ matrix.os }}
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-node@v6
        with:
          node-version: 26
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: python -m pip install uv
      - run: python .ci/check_wheel.py --resolution ${{ matrix.resolution }}
