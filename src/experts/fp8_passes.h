// The fused FP8 layer: the passes of layer.h for the recipe "fp8_block", with 8-bit results between the
// products.
#pragma once

#include "experts/layer.h"

namespace turnout::experts::fp8 {

// What the layer lacks for these passes, or nothing. They then take `preactivation` and its gradient as the
// bytes that include/turnout/experts.h describes.
const char* unmet_need(const Layer& layer, bool trains);

void forward(Call& call, const Layer& layer, const Tensor& preactivation, const Tensor& out);
void down_backward(Call& call, const Layer& layer, const Tensor& preactivation, const Tensor& grad_out,
                   const DownGradients& grads);
void up_backward(Call& call, const Layer& layer, const Tensor& grad_preactivation, const UpGradients& grads);

}  // namespace turnout::experts::fp8
