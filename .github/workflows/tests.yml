# This workflow has passed actionlint, and has never run.
name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  PYTEST_ADDOPTS: -m "not real_data" # the recordings and picture sets are not in the repository
  HF_HUB_DISABLE_TELEMETRY: "1"

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      image: python:3.15-bookworm # .ci/run names Debian's packages, and start.py fetches Python 3.14
      # Network namespaces and loop devices need these. An init process reaps the orphans of killed sessions.
      options: --privileged --init --volume /dev:/dev
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - uses: mamba-org/setup-micromamba@v3
      - run: bash .ci/run

  windows:
    runs-on: windows-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - name: Put Chrome on the PATH
        run: Add-Content $env:GITHUB_PATH "$env:ProgramFiles\Google\Chrome\Application"
      - run: python start.py test
