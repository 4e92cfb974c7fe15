// Quantizes a product's operands by a recipe, into scratch that is held for as long as the Quantizer.
#pragma once

#include <cstdint>
#include <list>
#include <optional>

#include "core/stage.h"
#include "gemm/problem.h"
#include "quant/jobs.h"
#include "quant/random.h"
#include "quant/recipes.h"

namespace turnout::gemm {

struct Recipe {
  std::optional<quant::RecipeDefinition> rules;
  quant::Seed seed;

  explicit operator bool() const { return rules.has_value(); }
  Recipe with_next_seed() const { return {rules, {seed.host + 1, seed.device, seed.dtype}}; }
};

// It leaves alone what is quantized already, and everything if there is no recipe or nothing to multiply.
class Quantizer {
 public:
  // If it `rounds`, operands that would only be dequantized again get their values in place of codes.
  Quantizer(const Stage& stage, const Recipe& recipe, const Problem& product, bool rounds = false);

  // Each group's rows, which may be gathered, become one split. Other rows are neither read nor written.
  Quantizer& activations() { return rows(product_.a, false); }
  Quantizer& gradients() { return rows(product_.kind == Kind::kWgrad ? product_.b : product_.a, true); }
  // The two weights of a pair are quantized as one. If there is just one, its job may be left to the caller.
  Quantizer& weights(std::optional<quant::QuantizeJob>* left = nullptr);

  void multiply(const auto& run_product) const { run_product(stage_, product_); }

  // For a caller that completes the product itself, with the scratch that is left.
  const Problem& product() const { return product_; }
  const Stage& stage() const { return stage_; }

 private:
  Quantizer& rows(Operand& operand, bool is_gradient);
  bool rounds(DType values) const;
  void read_columns(const quant::QuantizedTensor& weights);

  Stage stage_;
  Problem product_;
  quant::RecipeDefinition rules_;
  quant::Seed seed_;
  bool rounds_;
  std::list<quant::QuantizedTensor> copies_;
};

// Quantizes both operands of an fprop, a dgrad or a wgrad, if there is a recipe, and runs the product.
void run_by_recipe(const Stage& stage, const Recipe& recipe, const Problem& product);

// Whether a Quantizer has rounded the operand. Its `data` is then exact but for the float32 scales, which are
// all that `quantized` has.
inline bool is_rounded(const Operand& operand) {
  return operand.quantized != nullptr && operand.quantized->is_scratch &&
         !operand.quantized->copy(operand.columnwise).codes;
}

}  // namespace turnout::gemm
