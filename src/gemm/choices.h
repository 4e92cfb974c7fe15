// What selection does with each kind of product on a card, in words for turnout_info.
#pragma once

#include <string>
#include <vector>

#include "gemm/select.h"

namespace turnout::gemm {

struct Choice {
  std::string products;
  std::string backend;
  std::string testing;  // whether this backend has ever run on this kind of card
};

std::vector<Choice> choices(const Card& card);

}  // namespace turnout::gemm
