// Lets fit_cost_model.py try other constants in the planner's own cost models.
#include <algorithm>
#include <cstddef>
#include <cstring>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "plan/plan.hpp"
#include "plan/sm80/cost_model.hpp"
#include "plan/sm90/cost_model.hpp"

namespace octavo::plan {
namespace {

using Prediction = std::function<double(const double* constants)>;

std::vector<Prediction>& predictions() {
  static std::vector<Prediction> all;
  return all;
}

/// An architecture's `Costs` is nothing but doubles.
template <class Costs>
Prediction prediction_for(const Request& request, const auto& launch) {
  return [=](const double* constants) {
    Costs costs;
    std::memcpy(static_cast<void*>(&costs), constants, sizeof costs);
    return predict_microseconds(request, launch, costs);
  };
}

/// Empty for a plan whose time is not one prediction.
Prediction prediction_of(const Request& request, const Plan& plan) {
  if (const auto* launch = std::get_if<sm90::Launch>(&plan.launch)) {
    return prediction_for<sm90::Costs>(request, *launch);
  }
  const auto* launch = std::get_if<sm80::Launch>(&plan.launch);
  if (launch == nullptr || launch->tail.channels > 0) return {};
  return prediction_for<sm80::Costs>(request, launch->choice);
}

/// The sweep gives INT4 bf16 scales, and MXFP4 scales that are close enough for FP8 inputs.
FourBitFormat four_bit_of(Format format, int group_size, bool has_zeros) {
  if (format == Format::uint4) return FourBitFormat::int4(group_size, DType::bf16, has_zeros);
  if (group_size == FourBitFormat::nvfp4().group_size) return FourBitFormat::nvfp4();
  FourBitFormat mxfp4 = FourBitFormat::mxfp4();
  mxfp4.has_close_scales = true;
  return mxfp4;
}

}  // namespace

#pragma GCC visibility push(default)

/// Adds the plan with this description, and says whether an H100 is offered one.
extern "C" bool add_plan(const char* description, int m, int n, int k, int block_rows,
                         int block_cols, int has_zeros) {
  const std::string wanted = description;
  Target target = kH100;
  if (wanted.starts_with("sm80")) target.backend = Backend::sm80;
  for (std::size_t format = 0; format < format::kCount; ++format) {
    for (const DType tokens : {DType::fp8, DType::int8, DType::bf16, DType::fp16}) {
      const format::Operands operands{static_cast<Format>(format), tokens};
      if (wanted.find(describe(operands)) == std::string::npos) continue;
      // Scales that belong to the codes' values are no scales to the planner.
      const bool has_records = operands.description().has_records;
      const Block block{block_rows, operands.has_exact_sums() || has_records ? k : block_cols};
      Problem problem = Problem::of_shape(m, n, k, block, operands);
      if (has_records)
        problem.b.four_bit = four_bit_of(operands.weights, block_cols, has_zeros != 0);
      const Request request = Request::of(problem, target);
      const std::vector<Plan> plans = all_plans(request);
      const auto plan = std::ranges::find(plans, wanted, [](auto& each) { return describe(each); });
      if (plan == plans.end() || !prediction_of(request, *plan)) return false;
      predictions().push_back(prediction_of(request, *plan));
      return true;
    }
  }
  return false;
}

/// Writes a time for each plan that was added.
extern "C" void predict(const double* constants, double* microseconds) {
  std::ranges::transform(predictions(), microseconds,
                         [&](const Prediction& prediction) { return prediction(constants); });
}

#pragma GCC visibility pop

}  // namespace octavo::plan
