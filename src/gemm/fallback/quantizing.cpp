// A product whose epilogue quantizes only stores, and that epilogue follows.
#include "gemm/fallback/quantizing.h"

#include "gemm/fallback/fallback.h"

namespace turnout::gemm::fallback {

void store_then_quantize(Stage stage, const Problem& product, const Store& store) {
  const GroupTable& groups = product.groups;
  const Matrix stored = stage.take_matrix(DType::kBFloat16, groups.rows, product.product_width());
  Problem storing = product;
  storing.slots.weights = {};
  storing.out = Operand::rows(stored);
  storing.epilogue = {.bias = product.epilogue.bias};
  store(stage, storing);
  const quant::BlockItems items{groups.rows, static_cast<int32_t>(product.output_width()),
                                &groups.summary->begin, &groups.summary->end};
  const auto pass = [&]<Finish kFinish>() {
    stage.for_each(items.count(stage.queue()),
                   QuantizingPass<kFinish>{items, stored, product.slots, product.out.matrix(),
                                           product.epilogue, kept_range(product.epilogue.activation)});
  };
  if (product.epilogue.finish == Finish::kActivate) return pass.operator()<Finish::kActivate>();
  pass.operator()<Finish::kActivateGrad>();
}

}  // namespace turnout::gemm::fallback
