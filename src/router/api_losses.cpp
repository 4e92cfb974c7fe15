// The balancing losses and the bias update.
#include "router/arguments.h"
#include "router/losses.h"
#include "router/rows.h"
#include "router/tuned.h"

namespace turnout::router {
namespace {

const Tensor& expect_counts(const Tensor& counts) {
  return counts.expect_dtype({DType::kInt32, DType::kInt64, DType::kInt16, DType::kFloat32, DType::kBFloat16,
                              DType::kFloat16, DType::kFloat64});
}

const Tensor& expect_scalar(const Tensor& scalar) {
  require(!scalar || scalar.numel() == 1, scalar.name(), " must have one element, got shape ", scalar);
  return scalar.expect_any_float();
}

// A vector as one row.
Matrix as_rows(const Tensor& tensor) {
  return tensor.rank() == 1 ? tensor.matrix().transposed() : tensor.matrix();
}

// What a call of a loss is asked for: the loss, its gradient or both.
struct Results {
  Tensor loss;
  Tensor gradient;
  Matrix grad_loss;
  Total total;

  template <typename Args>
  Results(Call& call, const Args& args, const DLTensor* gradient_tensor, const char* gradient_name)
      : loss(expect_scalar(call.optional_output(args.loss, "loss"))),
        gradient(packed_output(call, gradient_tensor, gradient_name).expect_float()),
        total(Total::carve(call, loss)) {
    require(loss || gradient, "loss or ", gradient_name, " is required, got neither");
    const Tensor factor = expect_scalar(call.optional_input(args.grad_loss, "grad_loss"));
    grad_loss = Matrix::packed(factor.data(), factor.dtype(), 1, 1);
  }
};

template <typename Args>
DeviceScalar read_total_tokens(Call& call, const Args& args) {
  require(args.total_tokens >= 0, "total_tokens must be positive, got ", args.total_tokens);
  return call.scalar(args.total_tokens, args.total_tokens_tensor, "total_tokens");
}

// Zero is a batch of padding.
void check_total_tokens(const Call& call, const DeviceScalar& total_tokens) {
  if (!call.checks_values()) return;
  const int64_t total = call.read_scalar(total_tokens);
  require(total >= 0, "total_tokens must not be negative, got ", total);
}

template <typename Args>
bool has_total_tokens(const Args& args) {
  return args.total_tokens != 0 || args.total_tokens_tensor != nullptr;
}

// The number of real tokens in each sequence.
class RealTokens {
 public:
  RealTokens(Call& call, const Tensor& mask, int64_t sequences)
      : mask_(mask.matrix()),
        sequences_(sequences),
        real_(mask ? call.scratch<int64_t>(sequences) : nullptr) {}

  TokenTotal count(const Queue& queue, int64_t sequence_length) const {
    if (real_ != nullptr) {
      queue.run([&] { count_real_on_cpu(mask_, sequences_, real_); },
                [&] { count_real_on_gpu(queue.stream, mask_, sequences_, real_); });
    }
    return {{sequence_length}, real_};
  }

 private:
  Matrix mask_;
  int64_t sequences_;
  int64_t* real_;
};

float balance_coeff(float coeff, int64_t experts, int64_t divisor) {
  return static_cast<float>(coeff * static_cast<double>(experts) / static_cast<double>(divisor));
}

// The search for each token's k largest logits. With counts from the caller there is none, and k is 0.
Route plan_counting(Call& call, const turnout_balance_loss_args& args, const Tensor& logits,
                    const Tensor& mask, const Tensor& own_counts) {
  const int64_t sequences = max_of<int64_t>(args.num_sequences, 1);
  Route route{.logits = Rows(logits.matrix()),
              .weighting = {curve_of(args.score)},
              .mask = mask.matrix(),
              .sequences = sequences,
              .sequence_length = logits.size(0) / sequences};
  if (args.counts != nullptr) return route;
  route.k = args.k;
  route.counts = own_counts ? static_cast<int32_t*>(own_counts.data())
                            : call.scratch<int32_t>(sequences * logits.size(1));
  return route;
}

void balance_loss(Call& call, const turnout_balance_loss_args& args) {
  const Tensor logits = expect_logits(call.input(args.logits, "logits"));
  const int64_t experts = logits.size(1);
  expect_k(args.k, experts);
  const int64_t sequences = max_of<int64_t>(args.num_sequences, 1);
  require(args.num_sequences >= 0 && sequences <= INT32_MAX && logits.size(0) % sequences == 0,
          "num_sequences must divide the ", logits.size(0), " tokens, got ", args.num_sequences);
  const auto expect_count_shape = [&](const Tensor& counts) {
    return args.num_sequences == 0 ? counts.expect_shape({experts})
                                   : counts.expect_shape({sequences, experts});
  };
  const Tensor mask = read_mask(call, args.mask, logits);
  const Tensor counts = expect_count_shape(expect_counts(call.optional_input(args.counts, "counts")));
  const Tensor own_counts = expect_count_shape(packed_output(call, args.own_counts, "own_counts"));
  own_counts.expect_dtype({DType::kInt32});
  require(!counts || !own_counts, "own_counts must be left out when counts is given, got both");
  const DeviceScalar total_tokens = read_total_tokens(call, args);
  const Results results(call, args, args.grad_logits, "grad_logits");
  results.gradient.expect_shape_of(logits);
  const RealTokens real_tokens(call, has_total_tokens(args) ? Tensor() : mask, sequences);
  const Route route = plan_counting(call, args, logits, mask, own_counts);
  // A dense loss numbers its columns in 32 bits.
  const bool in_one_pass =
      call.queue().on_gpu && results.loss && is_tuned(route) && sequences * experts <= INT32_MAX;
  float* sums =
      in_one_pass ? call.scratch<float>(max_probability_sums(sequences) * sequences * experts) : nullptr;
  if (!call.ready()) return;
  check_total_tokens(call, total_tokens);

  const Queue& queue = call.queue();
  const Balance balance{
      Rows(counts ? as_rows(counts) : Matrix::packed(route.counts, DType::kInt32, sequences, experts)),
      has_total_tokens(args) ? TokenTotal{total_tokens} : real_tokens.count(queue, route.sequence_length),
      balance_coeff(args.coeff, experts, args.k * sequences)};
  const BalanceLoss loss{{route.logits, route.mask}, route.weighting.curve, route.sequence_length, balance};
  if (in_one_pass) {
    int64_t rows = 0;
    queue.run([] {}, [&] { rows = sum_probabilities_tuned(queue.stream, route, sums); });
    const Matrix matrix = Matrix::packed(sums, DType::kFloat32, rows, sequences * experts);
    sum_rows(queue, DenseBalanceLoss<float>(matrix, balance), results.total);
  } else {
    if (!counts) run(queue, route);
    if (results.loss) sum_rows(queue, loss, results.total);
  }
  if (results.gradient)
    each_row(queue, BalanceGradient{loss, results.grad_loss, Rows(results.gradient.matrix())});
}

void dense_balance_loss(Call& call, const turnout_dense_balance_loss_args& args) {
  const Tensor counts = expect_counts(call.input(args.counts, "counts")).expect_shape({kAnyLength});
  const int64_t columns = counts.expect_int32_lengths().size(0);
  const int64_t experts = args.num_experts;
  require(experts >= 1 && columns % experts == 0, "num_experts must divide the ", columns, " counts, got ",
          experts);
  expect_k(args.k, experts);
  require(has_total_tokens(args), "total_tokens must be positive, got 0");
  const Results results(call, args, args.grad_probabilities, "grad_probabilities");
  const Tensor probabilities = results.loss ? call.input(args.probabilities, "probabilities")
                                            : call.optional_input(args.probabilities, "probabilities");
  probabilities.expect_shape({kAnyLength, columns}).expect_float();
  results.gradient.expect_shape({probabilities ? probabilities.size(0) : kAnyLength, columns});
  const Matrix by_sequence{counts.data(),    columns / experts, experts, experts * counts.stride(0),
                           counts.stride(0), counts.dtype()};
  const Balance balance{
      Rows(by_sequence), {read_total_tokens(call, args)}, balance_coeff(args.coeff, experts, args.k)};
  if (!call.ready()) return;
  check_total_tokens(call, balance.tokens.of_all);

  if (results.loss) {
    dispatch_float(probabilities.dtype(), [&]<typename T>() {
      sum_rows(call.queue(), DenseBalanceLoss<T>(probabilities.matrix(), balance), results.total);
    });
  }
  if (results.gradient) {
    each_row(call.queue(), DenseBalanceGradient{{results.gradient.matrix(), balance}, results.grad_loss});
  }
}

void z_loss(Call& call, const turnout_z_loss_args& args) {
  const Tensor logits = expect_logits(call.input(args.logits, "logits"));
  const Tensor mask = read_mask(call, args.mask, logits);
  const Results results(call, args, args.grad_logits, "grad_logits");
  results.gradient.expect_shape_of(logits);
  const RealTokens real_tokens(call, mask, 1);
  if (!call.ready()) return;

  const Queue& queue = call.queue();
  const ZLoss loss{
      {Rows(logits.matrix()), mask.matrix()}, real_tokens.count(queue, logits.size(0)), args.coeff};
  if (results.loss) sum_rows(queue, loss, results.total);
  if (results.gradient) each_row(queue, ZGradient{loss, results.grad_loss, Rows(results.gradient.matrix())});
}

void update_bias(Call& call, const turnout_update_bias_args& args) {
  const Tensor bias = call.input(args.bias, "bias").expect_any_float().expect_int32_lengths();
  require(bias.rank() == 1 || bias.rank() == 2, "bias must have shape [E] or [layers, E], got ", bias);
  const Tensor counts = expect_counts(call.input(args.counts, "counts")).expect_shape_of(bias);
  const Tensor out = call.output(args.out, "out").expect_shape_of(bias).expect_any_float();
  if (call.ready())
    each_row(call.queue(), BiasUpdate{as_rows(bias), as_rows(counts), args.rate, as_rows(out)});
}

}  // namespace
}  // namespace turnout::router

turnout_status turnout_balance_loss(const turnout_balance_loss_args* args, const turnout_context* context) {
  return turnout::run_call("turnout_balance_loss", args, context, turnout::router::balance_loss);
}

turnout_status turnout_dense_balance_loss(const turnout_dense_balance_loss_args* args,
                                          const turnout_context* context) {
  return turnout::run_call("turnout_dense_balance_loss", args, context, turnout::router::dense_balance_loss);
}

turnout_status turnout_z_loss(const turnout_z_loss_args* args, const turnout_context* context) {
  return turnout::run_call("turnout_z_loss", args, context, turnout::router::z_loss);
}

turnout_status turnout_update_bias(const turnout_update_bias_args* args, const turnout_context* context) {
  return turnout::run_call("turnout_update_bias", args, context, turnout::router::update_bias);
}
