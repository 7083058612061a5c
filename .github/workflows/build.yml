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

  shaders:
    strategy:
      fail-fast: false
      matrix:
        # The versions of MSL that torch asks for on macOS 14, 15 and 26.
        include:
          - { os: macos-15, language: metal3.1 }
          - { os: macos-15, language: metal3.2 }
          - { os: macos-26, language: metal4.0 }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: make build
      - run: xcrun --sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
      - name: Give every shader to Apple's compiler
        env:
          LANGUAGE: ${{ matrix.language }}
        run: |
          .venv/bin/python tools/dump_kernels.py metal build/metal
          for shader in build/metal/*.metal; do
            xcrun --sdk macosx metal "-std=$LANGUAGE" -fno-fast-math -c "$shader" -o "$shader.air"
          done
      - name: Self-tests on the runner's virtual GPU, for information
        continue-on-error: true
        run: .venv/bin/tinsmith doctor
