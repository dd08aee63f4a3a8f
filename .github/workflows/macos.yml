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
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install -e '.[mlx]'
      - name: Install the Metal toolchain if Xcode came without it
        run: xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
      - run: python .github/compile_shaders.py

  suite:
    name: suite, ${{ matrix.torch }} torch
    runs-on: macos-15
    timeout-minutes: 150
    strategy:
      fail-fast: false
      matrix:
        torch: [pinned, newest]
    defaults:
      run:
        shell: bash # with pipefail, so that tee does not hide a failure
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12" # metalcompute has wheels up to 3.13
      - name: Set up
        id: setup
        run: |
          make .venv/ready
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
          mkdir reports
      - if: matrix.torch == 'newest'
        run: python -m pip install --upgrade torch

      # Each step from here on runs even if an earlier one failed.
      - name: doctor
        if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: metalrnn doctor | tee reports/doctor.txt
      # The suite leaves out a device that is missing, so each is also asked for by name.
      - name: Both launchers, MPS and MLX's GPU are present
        if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: |
          python -c "
          import metalrnn as mr, metalrnn.mlx as mm, torch
          for name in 'metal', 'metal-direct': mr.LSTM(1, 1, device=name)
          mm.LSTM(1, 1, backend='gpu')
          torch.ones(1, device='mps').cpu()"
      - name: The CPU, the emulator, real MPS and MLX, and the look-alikes against the real modules
        if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: make test ARGS="--without-device metal --without-device metal-direct"
      - name: Device metal-direct
        if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: make test ARGS="--device metal-direct"
      - name: Device metal
        if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: make test ARGS="--device metal"
      - name: Fuzz our layers on MLX's GPU
        if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: metalrnn fuzz --target metalrnn.mlx:gpu --seconds 120 --out reports/findings
      # The runner's GPU is virtual: this shows that bench works, and its timings mean little.
      - name: bench
        if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: |
          status=0
          for device in cpu metal metal-direct; do
            metalrnn bench --device "$device" --rounds 2 --shape 100,1,64,128 --shape 50,32,128,256 \
              2>&1 | tee "reports/bench-$device.txt" || status=1
          done
          metalrnn bench --device metal-direct --suite mlx --rounds 2 --shape speaker --shape lm \
            2>&1 | tee reports/bench-mlx.txt || status=1
          exit "$status"
      - if: ${{ always() }}
        uses: actions/upload-artifact@v4
        with:
          name: reports-${{ matrix.torch }}-torch
          path: reports
