/* The whole C API of turnout. core.h has the conventions. */
#ifndef TURNOUT_TURNOUT_H_
#define TURNOUT_TURNOUT_H_

#include "turnout/batched.h"
#include "turnout/cards.h"
#include "turnout/core.h"
#include "turnout/dispatch.h"
#include "turnout/experts.h"
#include "turnout/gemm.h"
#include "turnout/quant.h"
#include "turnout/router.h"

#endif /* TURNOUT_TURNOUT_H_ */
