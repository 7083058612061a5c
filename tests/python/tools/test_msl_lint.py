"""The checker as a command, and shaders that it must accept."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]

ELEMENTWISE = """
#include <metal_stdlib>
#define FUNCTION inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
#define ROUNDS 2

namespace outer {
namespace lanes {
using u32 = uint;
constant constexpr int kRun = 8;
constant constexpr float kTable[2] = {1.0F, 0x1p-3F};
template <int Bits> constant constexpr u32 kMask = (1U << Bits) - 1;

struct Shared { ulong sizes[4]; float scale; u32 count; };
template <class T> struct alignas(16) Run {
  enum : int { kBytes = kRun * int(sizeof(T)) };
  static constant constexpr bool kNarrow = sizeof(T) < 4;
  static T zero() { return T(0); }
  thread T& operator[](int k) thread { return values[k]; }
  T values[kRun];
};
struct Scratch { Run<float> runs[4]; };
struct View { device ushort* data; constant Shared& shared; };

template <class T> FUNCTION Run<T> load(const device T* from) { return *reinterpret_cast<const device Run<T>*>(from); }
template <int Rows, int Count> FUNCTION void clear(thread float (&values)[Rows * Count]) {
  for (auto& value : values) value = Run<float>::zero();
}

FUNCTION void scale(View view, threadgroup Scratch& scratch, u32 group, u32 local) {
  if (group >= view.shared.count) return;  // The whole group leaves.
  Run<ushort> run = load(view.data + group * kRun);
  Run<float> wide;
  clear<1, kRun>(wide.values);
  UNROLL
  for (int k = 0; k < kRun; ++k) wide[k] = as_type<float>(u32(run[k]) << 16) * view.shared.scale * kTable[k % 2];
  scratch.runs[local % 4] = wide;
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup | metal::mem_flags::mem_device);
  if (local >= 4) return;  // No barrier follows.
  wide = scratch.runs[3 - local];
#pragma unroll(ROUNDS)
  for (int k = 0; k < kRun; ++k) run[k] = ushort(as_type<u32>(wide[k]) >> 16 & kMask<16>);
  *(device Run<ushort>*)view.data = run;
}
}  // namespace lanes
}  // namespace outer

kernel void scale(device ushort* buffer0 [[buffer(0)]], constant outer::lanes::Shared& shared [[buffer(30)]],
                  uint group [[threadgroup_position_in_grid]], uint thread_index [[thread_position_in_threadgroup]]) {
  threadgroup outer::lanes::Scratch scratch;
  const outer::lanes::View view = {buffer0, shared};
  outer::lanes::scale(view, scratch, group, thread_index);
}
"""

NORM = """
#include <metal_stdlib>
using namespace metal;

template <class T, int Threads>
[[kernel, max_total_threads_per_threadgroup(Threads)]] void norm(
    const device T* input, device T* output, device atomic_uint* rows, constant uint& width,
    uint3 group [[threadgroup_position_in_grid]], ushort3 place [[thread_position_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]], uint team [[simdgroup_index_in_threadgroup]]) {
  threadgroup float sums[Threads / 32], greatest;
  const float4 x = float4(reinterpret_cast<const device vec<T, 4>*>(input + ulong(group.x) * width)[place.x]);
  const float sum = simd_sum(dot(x, x));
  if (lane == 0) sums[team] = sum;
  if (place.x == 0) greatest = -INFINITY;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const float top = max(simd_max(x.x), greatest);
  const float2 turn = float2(precise::cos(x.y), precise::sin(simd_shuffle_xor(x.z, 1)));
  const float4 y = exp2(x * M_LOG2E_F - top) * rsqrt(sums[0] + 1e-6f) + float4(turn, log(top), log2(exp(top)));
  output[min(lane, width - 1u)] = T(precise::tanh(simd_shuffle_down(y.w, 1) + simd_shuffle(y.x, 0)));
  atomic_fetch_add_explicit(rows, 1u, memory_order_relaxed);
}

#define INSTANCE(T) template [[host_name("norm_" #T)]] [[kernel]] decltype(norm<T, 256>) norm<T, 256>;
INSTANCE(float)
INSTANCE(half)
"""

MATRIX = """
#include <metal_stdlib>
#include <metal_simdgroup_matrix>

template <class T> inline void multiply(thread float2& sum, uint left, const threadgroup ushort* right) {
  metal::simdgroup_matrix<T, 8, 8> a, b;
  metal::simdgroup_float8x8 c = metal::make_filled_simdgroup_matrix<float, 8>(0.0f);
  reinterpret_cast<thread metal::vec<T, 2>&>(a.thread_elements()) = as_type<metal::vec<T, 2>>(left);
  for (int e = 0; e < 2; ++e) b.thread_elements()[e] = as_type<T>(right[e]);
  metal::simdgroup_multiply_accumulate(c, a, b, c);
  sum += reinterpret_cast<thread float2&>(c.thread_elements());
  sum += static_cast<metal::vec<float, 2>>(metal::vec<T, 2>(T(1.0f), b.thread_elements()[0]));
}

kernel void tile(device float* out [[buffer(0)]], uint lane [[thread_index_in_simdgroup]]) {
  alignas(16) threadgroup ushort keys[64][256];  // All 32 KiB.
  float2 sum = 0.0f;
  multiply<half>(sum, lane, keys[lane]);
  multiply<bfloat>(sum, lane, &keys[lane][2]);
  metal::simdgroup_barrier(metal::mem_flags::mem_none);
  metal::simdgroup_half8x8 narrow = metal::simdgroup_half8x8(half(sum.x));
  metal::simdgroup_load(narrow, reinterpret_cast<threadgroup half*>(keys), 256, ulong2(0, 8), true);
  metal::simdgroup_store(narrow, (device half*)out);
}
"""


def lint(*files, **environment):
    command = [sys.executable, ROOT / "tools" / "msl_lint.py", *files]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def verdict(*files):
    result = lint(*files)
    if result.returncode == 2 and "clang 19 or later" in result.stderr and not os.environ.get("CI"):
        pytest.skip(f"the MSL checker cannot run: {result.stderr}")
    return result


def write(path, text):
    path.write_text(text)
    return path


def test_valid_shaders_pass(tmp_path):
    (example,) = re.findall(r"```metal.*?\n(.*?)```", (ROOT / "docs" / "msl-checker.md").read_text(), re.DOTALL)
    shaders = {"elementwise": ELEMENTWISE, "norm": NORM, "matrix": MATRIX, "manual": example}
    shaders["carriage returns"] = ELEMENTWISE.replace("\n", "\r\n")
    result = verdict(*(write(tmp_path / f"{name}.metal", text) for name, text in shaders.items()))
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "msl_lint: 5 checked, 0 with faults\n")


def test_one_faulty_file_among_sound_ones_is_named_with_line_and_reason(tmp_path):
    sound = write(tmp_path / "sound.metal", MATRIX)
    faulty = write(tmp_path / "with a space.metal", MATRIX.replace("thread float2& sum", "float2& sum"))
    result = verdict(sound, faulty, sound)
    assert result.stdout == f"{faulty}:5: error: 'sum' names no address space for a pointer or reference: 'float2 &'\n"
    assert (result.returncode, result.stderr) == (1, "msl_lint: 3 checked, 1 with faults\n")


def test_missing_clang_is_not_a_verdict(tmp_path):
    result = lint(write(tmp_path / "a.metal", MATRIX), PATH=str(tmp_path), CLANG="")
    assert (result.returncode, result.stdout) == (2, "")
    assert "found no clang 19 or later; install one" in result.stderr


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo clang version 14.0.6", "is not clang 19 or later"),
        ('echo clang version 19.1.7; test "$1" = --version', "cannot compile the stand-in library"),
    ],
    ids=["old", "broken"],
)
def test_unusable_clang_is_not_a_verdict(tmp_path, script, message):
    clang = write(tmp_path / "clang", f"#!/bin/sh\n{script}\n")
    clang.chmod(0o755)
    result = lint(write(tmp_path / "a.metal", MATRIX), CLANG=str(clang))
    assert (result.returncode, message in result.stderr) == (2, True)


def test_missing_file_is_not_a_verdict(tmp_path):
    result = lint(tmp_path / "absent.metal")
    assert (result.returncode, f"cannot read {tmp_path / 'absent.metal'}" in result.stderr) == (2, True)
