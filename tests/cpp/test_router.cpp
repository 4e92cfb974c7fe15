// What only a C caller can reach: zeroed fields, outputs left out, and a loss with its gradient in one call.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <string>

#include "host_tensor.h"
#include "router/scores.h"

namespace {

using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;

TEST(Router, ZeroedFieldsMeanSoftmaxOverTheChosen) {
  HostTensor<float> logits({1, 4}, {0, std::log(3.0F), -1, 0});
  HostTensor<int32_t> ids({1, 2}, Ints(2));
  HostTensor<float> weights({1, 2}, Floats(2));
  ASSERT_EQ(
      call_with_workspace(turnout_route,
                          {.logits = logits.view(), .k = 2, .ids = ids.view(), .weights = weights.view()}),
      TURNOUT_OK);
  EXPECT_EQ(ids.values, (Ints{1, 0}));
  EXPECT_FLOAT_EQ(weights.values[0], 0.75F);
  EXPECT_FLOAT_EQ(weights.values[1], 0.25F);
}

TEST(Router, CountsAloneOverwriteWhatWasThere) {
  HostTensor<float> logits({3, 2}, {1, 0, 1, 0, 0, 1});
  HostTensor<int32_t> counts({2}, Ints(2, 99));
  ASSERT_EQ(call_with_workspace(turnout_route, {.logits = logits.view(), .k = 1, .counts = counts.view()}),
            TURNOUT_OK);
  EXPECT_EQ(counts.values, (Ints{2, 1}));
}

TEST(Router, OneCallGivesALossAndItsGradient) {
  HostTensor<float> logits({1, 2}, {std::log(3.0F), 0});
  HostTensor<float> loss({}, Floats(1));
  HostTensor<float> gradient({1, 2}, Floats(2));
  ASSERT_EQ(
      call_with_workspace(
          turnout_balance_loss,
          {.logits = logits.view(), .k = 1, .coeff = 1, .loss = loss.view(), .grad_logits = gradient.view()}),
      TURNOUT_OK);
  EXPECT_FLOAT_EQ(loss.values[0], 2 * 0.75F);
  EXPECT_FLOAT_EQ(gradient.values[0], 2 * 0.75F * 0.25F);
  EXPECT_FLOAT_EQ(gradient.values[1], -2 * 0.75F * 0.25F);
}

TEST(Router, TheBiasCanBeUpdatedInPlace) {
  HostTensor<float> bias({3}, {1, 1, 1});
  HostTensor<int32_t> counts({3}, {0, 1, 2});
  ASSERT_EQ(
      call_with_workspace(turnout_update_bias,
                          {.bias = bias.view(), .counts = counts.view(), .rate = 0.5F, .out = bias.view()}),
      TURNOUT_OK);
  EXPECT_EQ(bias.values, (Floats{1.5F, 1, 0.5F}));
}

TEST(Router, TheFullSoftmaxNeedsItsLogitsBack) {
  HostTensor<int32_t> ids({1, 1}, {0});
  HostTensor<float> slot({1, 1}, {1});
  HostTensor<float> gradient({1, 2}, Floats(2, 7));
  EXPECT_EQ(call_with_workspace(turnout_route_backward, {.score = TURNOUT_SCORE_SOFTMAX,
                                                         .ids = ids.view(),
                                                         .chosen_logits = slot.view(),
                                                         .grad_weights = slot.view(),
                                                         .grad_logits = gradient.view()}),
            TURNOUT_INVALID_VALUE);
  EXPECT_EQ(std::string(turnout_last_error()), "turnout_route_backward: logits is required, got none");
  EXPECT_EQ(gradient.values, Floats(2, 7));
}

// The one pass is known by its workspace, which holds a sum for each sequence and expert.
TEST(Router, TheBalanceLossTakesOnePassOnlyWhileItsSumsCanBeNumbered) {
  constexpr int64_t kExperts = 256;
  for (const int64_t sequences : {(1 << 23) - 1, 1 << 23}) {
    std::array shape{sequences, kExperts};
    const DLTensor logits{nullptr, {kDLCUDA, 0}, 2, {kDLFloat, 32, 1}, shape.data(), nullptr, 0};
    const DLTensor loss{nullptr, {kDLCUDA, 0}, 0, {kDLFloat, 32, 1}, nullptr, nullptr, 0};
    const turnout_balance_loss_args args{.struct_size = sizeof(args),
                                         .logits = &logits,
                                         .k = 1,
                                         .num_sequences = sequences,
                                         .counts = &logits,
                                         .loss = &loss};
    size_t bytes = 0;
    const turnout_context query{.struct_size = sizeof(turnout_context), .query_workspace_bytes = &bytes};
    ASSERT_EQ(turnout_balance_loss(&args, &query), TURNOUT_OK) << turnout_last_error();
    EXPECT_EQ(bytes >= sequences * kExperts * sizeof(float), sequences < 1 << 23);
  }
}

TEST(Router, SoftplusIsAccurateOverItsRange) {
  for (int step = -640; step <= 640; ++step) {
    const float x = static_cast<float>(step) / 8;
    EXPECT_NEAR(turnout::router::softplus(x) / std::log1p(std::exp(double{x})), 1.0, 4e-7) << x;
  }
}

}  // namespace
