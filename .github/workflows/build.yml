name: Build

on: [push, pull_request]

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: .ci/run

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04]
    runs-on: ${{ matrix.os }}
    env:
      MACOSX_DEPLOYMENT_TARGET: "14.0"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip wheel --no-deps --wheel-dir dist .
      - name: Give the wheel a manylinux tag, without which PyPI refuses it
        if: runner.os == 'Linux'
        run: |
          python -m pip install auditwheel patchelf
          mv dist built
          # torch's own wheel brings its library, and has loaded it before ours.
          auditwheel repair --exclude libtorch_cpu.so --wheel-dir dist built/*.whl
      - name: Install the wheel and fine-tune on the CPU
        env:
          TINSMITH_BACKEND: native
        run: |
          python -m pip install dist/*.whl
          tinsmith finetune --from-scratch --steps 2 --device cpu
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl

  mac:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - id: build
        run: make build
        timeout-minutes: 40
      # Each of the three runs even if another has failed, so that one push shows all that is wrong.
      - name: Give every shader to Apple's compiler
        run: .ci/mac shaders
        timeout-minutes: 30
      - name: Test the kernels, fine-tune and measure on the GPU
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: .ci/mac doctor
        timeout-minutes: 40
      - name: Run the tests, on MPS too
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: .ci/mac tests
        timeout-minutes: 120
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: report-${{ matrix.os }}
          path: build/mac
