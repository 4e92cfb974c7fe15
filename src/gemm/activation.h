// The experts' activations and their derivatives, for every backend's epilogue.
//
// Each is f(min(gate, limit)) * (at_most(at_least(up, -limit), limit) + up_shift); one that is not gated is
// f(gate) alone.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "core/math.h"

namespace turnout::gemm {

// The f above, which evaluate() defines.
enum class Curve : uint8_t { kSwish, kGelu, kGeluTanh, kRelu, kReluSquared, kCount };

struct Activation {
  Curve curve = Curve::kSwish;
  bool gated = true;
  bool interleaved = false;  // gate and up alternate, instead of all gates coming first
  bool is_plain = false;     // it may be taken for SwiGLU with no limit
  float alpha = 1.0F;
  float limit = INFINITY;
  float up_shift = 0.0F;

  // Columns among the pre-activations, for output column `col` of `width`.
  TURNOUT_HOST_DEVICE int64_t gate_column(int64_t col) const { return interleaved ? 2 * col : col; }
  TURNOUT_HOST_DEVICE int64_t up_column(int64_t col, int64_t width) const {
    return interleaved ? 2 * col + 1 : width + col;
  }
};

struct NamedActivation {
  const char* name;
  Activation defaults;
};

// In the order of turnout_activation.
inline constexpr std::array kActivations{
    NamedActivation{"swiglu", {.curve = Curve::kSwish, .is_plain = true}},
    NamedActivation{"swiglu_oai", {.curve = Curve::kSwish, .alpha = 1.702F, .limit = 7.0F, .up_shift = 1.0F}},
    NamedActivation{"geglu", {.curve = Curve::kGelu}},
    NamedActivation{"gelu", {.curve = Curve::kGelu, .gated = false}},
    NamedActivation{"silu", {.curve = Curve::kSwish, .gated = false}},
    NamedActivation{"relu", {.curve = Curve::kRelu, .gated = false}},
    NamedActivation{"relu2", {.curve = Curve::kReluSquared, .gated = false}},
    NamedActivation{"geglu_tanh", {.curve = Curve::kGeluTanh}},
    NamedActivation{"gelu_tanh", {.curve = Curve::kGeluTanh, .gated = false}},
};

// Calls `body.operator()<kCurve>()`, so that a loop inside it holds no switch.
template <int kFirst = 0, typename Body>
TURNOUT_HOST_DEVICE void dispatch_curve(Curve curve, Body&& body) {
  if constexpr (kFirst + 1 < static_cast<int>(Curve::kCount)) {
    if (curve != static_cast<Curve>(kFirst)) return dispatch_curve<kFirst + 1>(curve, body);
  }
  body.template operator()<static_cast<Curve>(kFirst)>();
}

struct CurvePoint {
  float value;
  float slope;
};

template <Curve kCurve>
TURNOUT_HOST_DEVICE CurvePoint evaluate(float x, [[maybe_unused]] float alpha) {
  if constexpr (kCurve == Curve::kSwish) {
    const float sigmoid = fast_sigmoid(alpha * x);
    const float value = x * sigmoid;
    return {value, sigmoid + alpha * value * (1.0F - sigmoid)};
  } else if constexpr (kCurve == Curve::kGelu) {
    const float below = fast_normal_cdf(x);
    return {x * below, below + x * 0.39894228F * fast_exp(-0.5F * x * x)};
  } else if constexpr (kCurve == Curve::kGeluTanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u). From 100 on it is exactly 0 or 1, and x^3 might overflow.
    constexpr float kLinear = 1.59576912F;
    constexpr float kCubic = 0.044715F * kLinear;
    const float square = at_most(x * x, 1e4F);
    const float below = fast_sigmoid(x * (kLinear + kCubic * square));
    return {x * below, below + x * below * (1.0F - below) * (kLinear + 3.0F * kCubic * square)};
  } else {
    const float positive = at_least(x, 0.0F);
    if constexpr (kCurve == Curve::kRelu) return {positive, x > 0.0F ? 1.0F : 0.0F};
    return {positive * positive, 2.0F * positive};
  }
}

struct Activated {
  float value;
  float by_gate;  // partial derivatives; a value exactly at the limit still gets one, as in PyTorch
  float by_up;
};

// `up` is ignored if the activation is not gated. Unused results cost nothing. kPlain says that it is SwiGLU
// with no limit, which gives the same bits in two thirds of the instructions.
template <Curve kCurve, bool kPlain = false>
TURNOUT_HOST_DEVICE Activated activate(const Activation& activation, float gate, float up) {
  if constexpr (kPlain) {
    const CurvePoint point = evaluate<kCurve>(gate, 1.0F);
    const float factor = up + 0.0F;
    return {point.value * factor, point.slope * factor, point.value};
  }
  const float limit = activation.limit;
  const CurvePoint point = evaluate<kCurve>(at_most(gate, limit), activation.alpha);
  const float factor = activation.gated ? at_most(at_least(up, -limit), limit) + activation.up_shift : 1.0F;
  return {point.value * factor, gate > limit ? 0.0F : point.slope * factor,
          fabsf(up) > limit ? 0.0F : point.value};
}

// Calls `body.operator()<kCurve, kPlain>()`.
template <typename Body>
TURNOUT_HOST_DEVICE void dispatch_activation(const Activation& activation, Body&& body) {
  if (activation.is_plain) return body.template operator()<Curve::kSwish, true>();
  dispatch_curve(activation.curve, [&]<Curve kCurve>() { body.template operator()<kCurve, false>(); });
}

}  // namespace turnout::gemm
