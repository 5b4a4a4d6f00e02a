# Runs the README's two commands on a fresh machine.
#
# The macOS job has not run: the project has no Mac, and this file is only linted. GitHub's Macs are virtual
# machines with no Neural Engine, so that job tests the build, the CPU device and the fallback to it.
name: README commands

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  readme:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: macOS arm64
            runner: macos-15
          - name: Linux x86-64
            runner: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build, train and print a sample
        run: examples/run.sh
      - name: Run the tests
        run: tests/run.sh
      - name: Describe the machine
        if: ${{ !cancelled() }}
        run: build/anegrad doctor --json | tee doctor.json
        shell: bash
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: doctor-${{ matrix.runner }}
          path: doctor.json
