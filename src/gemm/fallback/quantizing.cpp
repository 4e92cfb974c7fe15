// A product whose epilogue quantizes only stores, and that epilogue follows.
#include "gemm/fallback/quantizing.h"

#include "gemm/fallback/fallback.h"

namespace turnout::gemm {

DeferredEpilogue::DeferredEpilogue(Stage& stage, const Problem& product)
    : stored(stage.take_matrix(DType::kBFloat16, product.groups.rows, product.product_width())),
      slots(product.slots),
      out(product.out.matrix()),
      epilogue(product.epilogue),
      range(kept_range(product.epilogue.activation)) {}

Problem DeferredEpilogue::storing(Problem product) const {
  product.slots.weights = {};
  product.out = Operand::rows(stored);
  product.epilogue = {.bias = epilogue.bias};
  return product;
}

void fallback::store_then_quantize(Stage stage, const Problem& product, const Store& store) {
  const GroupTable& groups = product.groups;
  const DeferredEpilogue deferred(stage, product);
  store(stage, deferred.storing(product));
  const quant::BlockItems items{groups.rows, static_cast<int32_t>(product.output_width()),
                                &groups.summary->begin, &groups.summary->end};
  const int64_t count = items.count(stage.queue());
  if (product.epilogue.finish == Finish::kActivate)
    return stage.for_each(count, QuantizingPass<Finish::kActivate>{items, deferred});
  stage.for_each(count, QuantizingPass<Finish::kActivateGrad>{items, deferred});
}

}  // namespace turnout::gemm
