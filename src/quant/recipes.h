// The recipes: how each quantizes the operands of a product, in blocks along its sum.
#pragma once

#include <array>

#include "quant/format.h"
#include "turnout/quant.h"

namespace turnout::quant {

struct RecipeDefinition {
  const char* name;
  Format rows;  // of activations and their gradients
  Format weights;
  bool e5m2_gradients = false;
  bool stochastic_gradients = false;
  bool hadamard = false;  // in the column-wise copies of rows
  bool pow2 = false;
  uint32_t options = 0;  // those that apply, each of which turns one of the above into its opposite

  constexpr RecipeDefinition with(uint32_t given) const {
    RecipeDefinition varied = *this;
    varied.e5m2_gradients ^= (given & (TURNOUT_RECIPE_E5M2_GRADIENTS | TURNOUT_RECIPE_E4M3_GRADIENTS)) != 0;
    varied.stochastic_gradients ^= (given & TURNOUT_RECIPE_NO_STOCHASTIC_ROUNDING) != 0;
    varied.hadamard ^= (given & TURNOUT_RECIPE_NO_HADAMARD) != 0;
    varied.pow2 ^= (given & TURNOUT_RECIPE_OTHER_SCALES) != 0;
    if ((given & TURNOUT_RECIPE_LINE_WEIGHTS) != 0) varied.weights.blocking = Blocking::kLine;
    return varied;
  }
};

// In the order of turnout_recipe.
inline constexpr std::array kRecipes{
    RecipeDefinition{.name = "none"},
    RecipeDefinition{.name = "mxfp8",
                     .rows = {Family::kMxFp8},
                     .weights = {Family::kMxFp8},
                     .options = TURNOUT_RECIPE_E5M2_GRADIENTS},
    RecipeDefinition{.name = "nvfp4",
                     .rows = {Family::kNvFp4},
                     .weights = {Family::kNvFp4, Blocking::kSquare},
                     .stochastic_gradients = true,
                     .hadamard = true,
                     .options = TURNOUT_RECIPE_NO_STOCHASTIC_ROUNDING | TURNOUT_RECIPE_NO_HADAMARD |
                                TURNOUT_RECIPE_LINE_WEIGHTS},
    RecipeDefinition{.name = "fp8",
                     .rows = {Family::kFp8, Blocking::kPart},
                     .weights = {Family::kFp8, Blocking::kPart},
                     .e5m2_gradients = true,
                     .options = TURNOUT_RECIPE_E4M3_GRADIENTS | TURNOUT_RECIPE_OTHER_SCALES},
    RecipeDefinition{.name = "fp8_block",
                     .rows = {Family::kFp8},
                     .weights = {Family::kFp8, Blocking::kSquare},
                     .pow2 = true,
                     .options = TURNOUT_RECIPE_E5M2_GRADIENTS | TURNOUT_RECIPE_OTHER_SCALES},
};

}  // namespace turnout::quant
