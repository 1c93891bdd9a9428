name: Tests

on:
  push:
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # The golden vectors are not part of the project, so their tests skip here.
  ci:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.12
            3.11
      - uses: actions/cache@v4
        with:
          path: ~/.cache/jaxops
          key: jaxops-${{ github.sha }}
          restore-keys: jaxops-
      - run: sudo apt-get update && sudo apt-get install -y ccache
      - run: env -u CI .ci/run

  # Warns of a change in JAX before it is released.
  nightly-jax:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make install
      - name: Install JAX's nightly build
        env:
          # A repository variable: the index that JAX's installation guide gives for nightly builds.
          INDEX: ${{ vars.JAX_NIGHTLY_INDEX }}
        run: >-
          .venv/bin/pip install --upgrade --pre jax jaxlib
          --extra-index-url "${INDEX:?set the repository variable JAX_NIGHTLY_INDEX}"
      - run: env -u CI make test
