// Quantizes a product's operands by a recipe, into scratch that is held for as long as the Quantizer.
#pragma once

#include <cstdint>
#include <functional>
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

inline Operand& gradient_of(Problem& product) { return product.kind == Kind::kWgrad ? product.b : product.a; }

// One copy of sorted rows, in scratch.
struct RowsCopy {
  quant::QuantizedTensor tensor;
  MatrixStack rounded;  // optional, in place of its codes
  DType dtype;          // of the values

  // It points into this.
  Operand operand() const;
};

// It leaves alone what is quantized already, and everything if there is no recipe or nothing to multiply.
class Quantizer {
 public:
  // If it `rounds`, operands that would only be dequantized again get their values in place of codes.
  Quantizer(const Stage& stage, const Recipe& recipe, const Problem& product, bool rounds = false);

  // Each group's rows, which may be gathered, become one split. Other rows are neither read nor written.
  // Gathered rows come with `positions`, the inverse of the slots' order.
  Quantizer& activations(const int32_t* positions = nullptr) {
    return rows(product_.a, false, positions, {});
  }
  // The same pass fills the `other` copy, if there is one.
  Quantizer& gradients(const int32_t* positions = nullptr, const std::optional<RowsCopy>& other = {}) {
    return rows(gradient_of(product_), true, positions, other);
  }
  // Room for the copy of a dgrad's gradient that a wgrad reads, or the reverse, if one pass is to make both.
  std::optional<RowsCopy> take_other_copy();
  // The two weights of a pair are quantized as one. If there is just one, its job may be left to the caller.
  Quantizer& weights(std::optional<quant::QuantizeJob>* left = nullptr);

  void multiply(const auto& run_product) const { run_product(stage_, product_); }

  // For a caller that completes the product itself, with the scratch that is left.
  const Problem& product() const { return product_; }
  const Stage& stage() const { return stage_; }

 private:
  Quantizer& rows(Operand& operand, bool is_gradient, const int32_t* positions,
                  const std::optional<RowsCopy>& other);
  quant::Format format_of_rows(bool is_gradient) const;
  RowsCopy take_copy(const Operand& operand, bool is_gradient, bool columnwise);
  bool rounds(DType values) const;
  bool rounds_tokens() const;
  bool gathers_tokens() const;
  void round_tokens(bool is_gradient, const int32_t* positions);
  void read_columns(const quant::QuantizedTensor& weights);

  Stage stage_;
  Problem product_;
  quant::RecipeDefinition rules_;
  quant::Seed seed_;
  bool rounds_;
  std::list<quant::QuantizedTensor> copies_;
};

// Runs the fprops, dgrads and wgrads of one pass. If there is a recipe, it quantizes their operands first.
class Multiplier {
 public:
  using Sequence = std::function<void(Stage, Multiplier&)>;

  // Calls `sequence`, in a rehearsal once for each way in which a card may take the recipe. `positions` are
  // as for Quantizer.
  static void perform(const Stage& stage, const Recipe& recipe, const int32_t* positions,
                      const Sequence& sequence);

  void run(Stage stage, const Problem& product) { run(stage, product, false); }
  // If it `shares`, the next product is the wgrad of this dgrad's gradient, or the reverse. Its copy of the
  // gradient may then be made along with this one's, and stay in `stage`.
  void run(Stage& stage, Problem product, bool shares);

 private:
  Multiplier(const Recipe& recipe, const int32_t* positions, bool rounds)
      : recipe_(recipe), positions_(positions), rounds_(rounds) {}

  Recipe recipe_;
  const int32_t* positions_;
  bool rounds_;
  std::optional<RowsCopy> waiting_;
};

// The same for a single product, which gathers nothing.
inline void run_by_recipe(const Stage& stage, const Recipe& recipe, const Problem& product) {
  Multiplier::perform(stage, recipe, nullptr,
                      [&](const Stage& rest, Multiplier& multiplier) { multiplier.run(rest, product); });
}

// Whether a Quantizer has rounded the operand. Its `data` is then exact but for the float32 scales, which are
// all that `quantized` has.
inline bool is_rounded(const Operand& operand) {
  return operand.quantized != nullptr && operand.quantized->is_scratch &&
         !operand.quantized->copy(operand.columnwise).codes;
}

}  // namespace turnout::gemm
