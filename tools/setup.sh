#!/bin/sh
# Checks this machine, then makes .venv with what building Tinsmith needs. PYTHON and CXX choose the tools.
set -eu

fail() {
  echo "tinsmith: error: $*" >&2
  exit 2
}

is_recent() {
  "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

find_python() {
  for candidate in ${PYTHON:+"$PYTHON"} python3 python3.14 python3.13 python3.12 python3.11; do
    if is_recent "$candidate"; then
      echo "$candidate"
      return
    fi
    [ -z "${PYTHON:-}" ] || break
  done
  found=$("${PYTHON:-python3}" --version 2>&1) || found=none
  fail "Python 3.11 or later is needed (found: $found). $get_python, or name one: make PYTHON=/path/to/python"
}

case $(uname -s) in
Darwin)
  [ "$(uname -m)" = arm64 ] ||
    fail "a Mac with Apple silicon is needed: torch has no builds for Intel Macs. On one, leave Rosetta's shell."
  macos=$(sw_vers -productVersion)
  [ "${macos%%.*}" -ge 14 ] || fail "macOS 14 or later is needed for bf16 on the GPU, and this is $macos. Update macOS."
  # From 2.15 on, torch needs macOS 15 for the GPU, yet its wheels install on 14.
  if [ "${macos%%.*}" -eq 14 ]; then torch='torch>=2.14,<2.15'; else torch='torch>=2.14,<2.17'; fi
  get_compiler="Install Apple's with: xcode-select --install"
  get_python="Install one with: brew install python"
  ;;
Linux)
  torch='torch>=2.11,<2.17'
  get_compiler="Install g++ 12 or later (on Debian and Ubuntu: sudo apt install g++)"
  get_python="Install one (on Debian and Ubuntu: sudo apt install python3 python3-venv)"
  ;;
*) fail "Tinsmith runs on macOS and Linux, not on $(uname -s). On Windows, use WSL." ;;
esac

# shellcheck disable=SC2086 # CXX may hold a launcher or flags
printf '#include <algorithm>\n#include <span>\nint f(std::span<int> s) { return std::ranges::max(s); }\n' |
  ${CXX:-c++} -std=c++20 -fsyntax-only -x c++ - 2>/dev/null ||
  fail "a C++20 compiler is needed, and '${CXX:-c++}' is missing or too old. $get_compiler"

if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
  python=$(find_python)
  "$python" -m venv .venv || fail "$python cannot make a virtual environment. $get_python"
fi
is_recent .venv/bin/python || fail ".venv has a Python older than 3.11. Remove that folder and run make again."

echo "Installing torch and the build tools into .venv; the first time, that takes a few minutes." >&2
.venv/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
  "$torch" "scikit-build-core>=0.11" cmake ninja ||
  fail "$torch could not be installed; pip's reason is above. Check the network and the disk," \
    "and that torch has a build for $(.venv/bin/python --version)."
