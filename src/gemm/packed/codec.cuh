// Widens packed weights to the A fragments of mma.m16n8k16.
//
// A *step* along the sum is 128 bytes of each line of weights, in *pieces* of 16 bytes. The order of the
// terms of a sum is free, so a lane widens whole pieces, and takes the elements of x in the same order.
#pragma once

#include "cuda/packed.cuh"
#include "quant/decoder.h"

namespace turnout::gemm::packed {

using quant::Family;

inline constexpr int kStepBytes = 128;
inline constexpr int kPieceBytes = 16;
inline constexpr int kPiecesPerStep = kStepBytes / kPieceBytes;

// `Element` is the type of 8-bit codes.
template <Family kFamilyOfCodes, typename Element = E4M3>
struct Codec {
  static constexpr Family kFamily = kFamilyOfCodes;
  static constexpr int kBits = quant::element_bits(kFamily);
  static constexpr int kPieceElements = 8 * kPieceBytes / kBits;
  static constexpr int kOctets = kPieceElements / 8;  // in a piece
  static constexpr int kStepElements = 8 * kStepBytes / kBits;
  static constexpr int kBlock = quant::block_length(kFamily);
  static constexpr int kScaleBytesPerStep = kFamily == Family::kFp8 ? 4 : kStepElements / kBlock;
  static constexpr int kScalesPerPiece = kFamily == Family::kNvFp4 ? 2 : 1;
  // A float32 scale is applied to the sum over a step, which is one block. The others are exact in bfloat16.
  static constexpr bool kScalesSums = kFamily == Family::kFp8;
  // Widening NVFP4 takes one product instead of two if it may leave the values this much too small.
  static constexpr float kShortfall = kFamily == Family::kNvFp4 ? 0x1p8F : 1.0F;

  // What widen() multiplies by, in both halves.
  __device__ __forceinline__ static uint32_t multiplier(uint32_t scale) {
    const float value =
        kFamily == Family::kNvFp4 ? decode_fp8<E4M3>(scale) * (0x1p126F / kShortfall) : decode_e8m0(scale);
    return __byte_perm(__float_as_uint(value), 0, 0x3232);
  }

  // The 8 elements of an octet as pairs: (0, 1), (2, 3)... of 8-bit codes, and (0, 4), (1, 5)... of 4-bit
  // ones.
  __device__ __forceinline__ static void widen(const uint4& piece, int octet, uint32_t multiplier,
                                               uint32_t (&pairs)[4]) {
    const uint32_t words[4] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kBits == 4) {
        // A code's three magnitude bits at 8 to 6 and its sign at 15 are its value times 2^-126.
        const uint32_t word = words[octet] >> (i / 2 * 8);
        pairs[i] = (i % 2 == 0 ? (word & 0x000F000F) * 0x1040 : (word & 0x00F000F0) * 0x0104) & 0x81C081C0;
        if constexpr (kFamily == Family::kMxFp4) pairs[i] = multiply(pairs[i], 0x7E807E80);
      } else {
        float low, high;
        decode_fp8_pair<Element>(words[2 * octet + i / 2] >> (i % 2 * 16), low, high);
        pairs[i] = cuda::pack_pair<BFloat16>(low, high);
      }
      if constexpr (!kScalesSums) pairs[i] = multiply(pairs[i], multiplier);
    }
  }

  // Eight elements of a token, paired in the same way.
  __device__ __forceinline__ static uint4 pair_up(const uint4& x) {
    if constexpr (kBits == 8) return x;
    return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632), __byte_perm(x.y, x.w, 0x5410),
            __byte_perm(x.y, x.w, 0x7632)};
  }

 private:
  __device__ __forceinline__ static uint32_t multiply(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(static_cast<__nv_bfloat162_raw>(__hmul2(
        __nv_bfloat162(bit_cast<__nv_bfloat162_raw>(a)), __nv_bfloat162(bit_cast<__nv_bfloat162_raw>(b)))));
  }
};

}  // namespace turnout::gemm::packed
