// Dequantizes packed weights to the A fragments of mma.m16n8k16.
//
// A *step* along the sum is 128 bytes of each line of weights, in *pieces* of 16 bytes. The order of the
// terms of a sum is free, so a lane dequantizes whole pieces, and takes the elements of x in the same order.
#pragma once

#include "cuda/packed.cuh"
#include "cuda/ptx/math.cuh"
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
  // Whether a line's scales may start within a word. NVFP4's of a step leave no room for that.
  static constexpr bool kMayBeSkewed = kFamily == Family::kMxFp4 || kFamily == Family::kMxFp8;
  // A float32 scale is applied to the sum over a step, which is one block. The others are exact in bfloat16.
  static constexpr bool kScalesSteps = kFamily == Family::kFp8;
  // Dequantizing 4 bits takes one product instead of two if it may leave the values this much too small.
  // MXFP4's smallest is then bfloat16's.
  static constexpr float kShortfall = kFamily == Family::kNvFp4 ? 0x1p8F : (kBits == 4 ? 0x1p5F : 1.0F);
  // The largest of MXFP4's scales for which one product is enough: 64.
  static constexpr uint32_t kLargestSmallScale = 133;

  struct PieceScales {
    uint32_t stored;
    uint32_t multipliers[kScalesPerPiece];  // in both halves

    __device__ __forceinline__ bool are_large() const {
      return kFamily == Family::kMxFp4 && stored > kLargestSmallScale;
    }
  };

  // Those of a piece, and where they lie among those of a line's step.
  using StoredScales =
      std::conditional_t<kScalesSteps, uint32_t, std::conditional_t<kScalesPerPiece == 2, uint16_t, uint8_t>>;
  __device__ __forceinline__ static int scales_offset(int piece) { return piece * kPieceElements / kBlock; }

  __device__ __forceinline__ static PieceScales decode_scales(uint32_t stored) {
    if constexpr (kScalesSteps) {
      return {};
    } else if constexpr (kFamily == Family::kNvFp4) {
      float low, high;
      decode_fp8_pair<E4M3>(stored, low, high);
      return {stored, {twice(low * (0x1p126F / kShortfall)), twice(high * (0x1p126F / kShortfall))}};
    } else if constexpr (kFamily == Family::kMxFp4) {
      constexpr uint32_t kLowestExponentBits = 0x00800080;
      return {stored, {(min(stored, kLargestSmallScale) + 254 - kLargestSmallScale) * kLowestExponentBits}};
    } else {
      return {stored, {twice(decode_e8m0(stored))}};
    }
  }

  // The 8 elements of an octet as pairs: (0, 1), (2, 3)... of 8-bit codes, and (0, 4), (1, 5)... of 4-bit
  // ones. finish_large() follows, and may be left out unless the scales are large.
  __device__ __forceinline__ static void dequantize(const uint4& piece, int octet, const PieceScales& scales,
                                                    uint32_t (&pairs)[4]) {
    const uint32_t words[4] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kBits == 4) {
        // A code's three magnitude bits at 8 to 6 and its sign at 15 are its value times 2^-126. `two` has
        // one code there, and the one before it 4 bits lower.
        const uint32_t word = words[octet];
        const uint32_t two = i < 2 ? ptx::select_bits(0x01DC01DC, word << 2, word << 8)
                                   : ptx::select_bits(0x01DC01DC, word >> 6, word);
        pairs[i] = (i % 2 == 0 ? two << 4 : two) & 0x81C081C0;
      } else {
        float low, high;
        decode_fp8_pair<Element>(words[2 * octet + i / 2] >> (i % 2 * 16), low, high);
        pairs[i] = cuda::pack_pair<BFloat16>(low, high);
      }
      if constexpr (!kScalesSteps)
        pairs[i] = multiply(pairs[i], scales.multipliers[octet * kScalesPerPiece / kOctets]);
    }
  }

  __device__ __forceinline__ static void finish_large(const PieceScales& scales, uint32_t (&pairs)[4]) {
    if constexpr (kFamily == Family::kMxFp4) {
      constexpr float kDone = 1 << (kLargestSmallScale - 127);
      const uint32_t rest = twice(decode_e8m0(max(scales.stored, kLargestSmallScale)) / kDone);
#pragma unroll
      for (uint32_t& pair : pairs) pair = multiply(pair, rest);
    }
  }

  // Eight elements of a token, paired in the same way. `swapped` gives 4 bits' pairs in the order 1, 0, 3, 2.
  __device__ __forceinline__ static uint4 pair_up(const uint4& x, bool swapped = false) {
    if constexpr (kBits == 8) return x;
    const uint32_t even = swapped ? 0x7632 : 0x5410;
    const uint32_t odd = swapped ? 0x5410 : 0x7632;
    return {__byte_perm(x.x, x.z, even), __byte_perm(x.x, x.z, odd), __byte_perm(x.y, x.w, even),
            __byte_perm(x.y, x.w, odd)};
  }

 private:
  // A value that bfloat16 holds exactly, in both halves.
  __device__ __forceinline__ static uint32_t twice(float value) {
    return __byte_perm(__float_as_uint(value), 0, 0x3232);
  }

  __device__ __forceinline__ static uint32_t multiply(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(static_cast<__nv_bfloat162_raw>(__hmul2(
        __nv_bfloat162(bit_cast<__nv_bfloat162_raw>(a)), __nv_bfloat162(bit_cast<__nv_bfloat162_raw>(b)))));
  }
};

// Calls `body.operator()<Codec>()`.
template <typename Body>
void dispatch_codec(const quant::Format& format, Body&& body) {
  quant::dispatch_family(format.family, [&]<Family kFamily>() {
    if constexpr (quant::element_bits(kFamily) == 8) {
      if (format.e5m2) return body.template operator()<Codec<kFamily, E5M2>>();
    }
    if constexpr (kFamily != Family::kInt4) body.template operator()<Codec<kFamily>>();
  });
}

}  // namespace turnout::gemm::packed
