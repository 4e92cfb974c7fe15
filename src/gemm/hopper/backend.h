// The Hopper backend of the grouped products.
#pragma once

#include "gemm/scaled.h"

namespace turnout::gemm::hopper {

// It takes 16-bit and FP8 operands whose widths, strides and addresses are multiples of 16 bytes.
bool supports(const RowProduct& product);
bool supports(const RowProductChain& chain);  // only of few rows
bool supports(const GroupProduct& product);
bool supports(const ScaledRowProduct& product);
bool supports(const ScaledGroupProduct& product);

void run(void* stream, const RowProduct& product);
void run(void* stream, const RowProductChain& chain);
void run(void* stream, const GroupProduct& product);
void run(void* stream, const ScaledRowProduct& product);
void run(void* stream, const ScaledGroupProduct& product);

}  // namespace turnout::gemm::hopper
