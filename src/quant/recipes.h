// The recipes: how each quantizes the operands of a product, in blocks along its sum.
#pragma once

#include <array>

#include "quant/format.h"

namespace turnout::quant {

struct RecipeDefinition {
  const char* name;
  Format rows;  // of activations and their gradients
  Format weights;
  bool e5m2_gradients = false;
  bool stochastic_gradients = false;
  bool hadamard = false;  // in the column-wise copies of rows
  bool pow2 = false;
};

// In the order of turnout_recipe.
inline constexpr std::array kRecipes{
    RecipeDefinition{.name = "none"},
    RecipeDefinition{.name = "mxfp8", .rows = {Family::kMxFp8}, .weights = {Family::kMxFp8}},
    RecipeDefinition{.name = "nvfp4",
                     .rows = {Family::kNvFp4},
                     .weights = {Family::kNvFp4, Blocking::kSquare},
                     .stochastic_gradients = true,
                     .hadamard = true},
    RecipeDefinition{.name = "fp8",
                     .rows = {Family::kFp8, Blocking::kPart},
                     .weights = {Family::kFp8, Blocking::kPart},
                     .e5m2_gradients = true},
    RecipeDefinition{.name = "fp8_block",
                     .rows = {Family::kFp8},
                     .weights = {Family::kFp8, Blocking::kSquare},
                     .pow2 = true},
};

}  // namespace turnout::quant
