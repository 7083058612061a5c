// Lanes for 64-bit Arm. Nothing here needs the BF16 extension, which an M1 lacks.
#pragma once

#include <arm_neon.h>

#define TS_WIDTH 4
#include "cpu/simd/vectors.h"

namespace tinsmith::TS_LANES {

TS_FUNCTION U32 load(const u16* source) { return vmovl_u16(read<uint16x4_t>(source)); }
TS_FUNCTION U32 load(const u8* source) { return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(read<u32>(source))))); }
TS_FUNCTION void store(u16* target, U32 value) { write(target, vmovn_u32(value)); }
TS_FUNCTION void store(u8* target, U32 value) {
  const uint16x4_t shorts = vmovn_u32(value);
  write(target, vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(shorts, shorts))), 0));
}

#define TS_CONVERTS_HALF
TS_FUNCTION F32 from_half(U32 bits) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(bits))); }
TS_FUNCTION U32 to_half(F32 value) { return vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32(value))); }

TS_FUNCTION F32 fused(F32 left, F32 right, F32 addend) { return vfmaq_f32(addend, left, right); }
TS_FUNCTION F32 minimum(F32 left, F32 right) { return vminq_f32(left, right); }
TS_FUNCTION F32 maximum(F32 left, F32 right) { return vmaxq_f32(left, right); }
TS_FUNCTION F32 square_root(F32 value) { return vsqrtq_f32(value); }

// The hardware's estimate has 8 bits; one Newton step doubles them.
TS_FUNCTION F32 inverse_root_estimate(F32 value) {
  const F32 estimate = vrsqrteq_f32(value);
  return estimate * vrsqrtsq_f32(value * estimate, estimate);
}

// Of a table of 16.
TS_FUNCTION F32 look_up(const float* table, U32 index) {
  const U32 bytes = index * 0x04040404U + 0x03020100U;
  return cast<F32>(vqtbl4q_u8(read<uint8x16x4_t>(table), cast<uint8x16_t>(bytes)));
}

TS_FUNCTION bool any_lane(U32 value) { return vmaxvq_u32(value) != 0; }

TS_FUNCTION U32 exchange(U32 value, int distance) {
  return distance == 1 ? vrev64q_u32(value) : vextq_u32(value, value, 2);
}

}  // namespace tinsmith::TS_LANES
