# What only a Mac can check. This workflow has not run yet.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  apple-compiler:
    runs-on: macos-15
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install -e .
      - name: Install the Metal toolchain if Xcode came without it
        run: xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
      - run: python .github/compile_shaders.py

  metal:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12" # metalcompute has wheels up to 3.13
      - name: Run the device tests on Metal
        run: make test ARGS="--device metal"
      # The runner's virtual GPU may lack SIMD-group functions, which doctor would report.
      - if: ${{ !cancelled() }}
        continue-on-error: true
        run: .venv/bin/metalrnn doctor
      - name: Run the emulator on Arm
        if: ${{ !cancelled() }}
        run: .venv/bin/python -m pytest tests/backend/launchers/test_checker.py
