// Fits the cost model to the times from sweep_plans.py, and prints src/plan/calibration.cpp.
//
//   fit_cost_model SWEEP [ITERATIONS] > calibration.cpp
//
// With 0 iterations it only reports how well the current calibration chooses.
#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <map>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "plan/cost_model.hpp"

namespace octavo::plan {
namespace {

struct Sample {
  MatmulPlan plan;
  float microseconds;
};

struct Shape {
  Request request;
  std::vector<Sample> samples;
};

constexpr std::array<std::pair<const char*, float Calibration::*>, 4> kShared = {{
    {"memory_bytes", &Calibration::memory_bytes},
    {"rereading", &Calibration::rereading},
    {"latency", &Calibration::latency},
    {"summing_by_rank", &Calibration::summing_by_rank},
}};

/// Plans that the planner no longer offers are left out.
std::vector<Shape> read_sweep(std::istream& lines) {
  std::map<std::array<int, 5>, std::map<std::string, float>> times;
  std::array<int, 5> key{};
  float time = 0;
  std::string description;
  while (lines >> key[0] >> key[1] >> key[2] >> key[3] >> key[4] >> time &&
         std::getline(lines >> std::ws, description)) {
    times[key][description] = time;
  }
  std::vector<Shape> shapes;
  for (const auto& [sizes, measured] : times) {
    const auto [m, n, k, block_rows, block_cols] = sizes;  // W4A8 has no block.
    Shape shape{
        block_rows == 0
            ? Request::of(W4A8Problem::of_shape(m, n, k), kH100)
            : Request::of(MatmulProblem::of_shape(m, n, k, {block_rows, block_cols}), kH100),
        {}};
    for (const MatmulPlan& plan : all_plans(shape.request)) {
      if (const auto found = measured.find(describe(plan)); found != measured.end()) {
        shape.samples.push_back({plan, found->second});
      }
    }
    if (!shape.samples.empty()) shapes.push_back(std::move(shape));
  }
  return shapes;
}

struct Score {
  double loss = 0;
  double mean_regret = 0;  ///< The logarithm of the chosen plan's time over the best plan's.
  double worst_regret = 0;
};

/// The loss is the expected regret of a slightly random choice, which is smooth in the
/// calibration, plus the error of the predictions, which keeps them physical.
Score score(const std::vector<Shape>& shapes, const Calibration& calibration) {
  constexpr double kSharpness = 60;
  constexpr double kErrorWeight = 1;
  Score total;
  std::vector<double> predicted;
  for (const auto& [request, samples] : shapes) {
    predicted.clear();
    for (const Sample& sample : samples) {
      predicted.push_back(std::log(predict_microseconds(request, sample.plan, calibration)));
    }
    const auto chosen = std::ranges::min_element(predicted);
    const double best = std::log(std::ranges::min(samples, {}, &Sample::microseconds).microseconds);
    double weights = 0;
    double regret = 0;
    double error = 0;
    for (std::size_t i = 0; i < samples.size(); ++i) {
      const double measured = std::log(samples[i].microseconds);
      const double weight = std::exp(kSharpness * (*chosen - predicted[i]));
      weights += weight;
      regret += weight * (measured - best) * (1 + 10 * (measured - best));
      error += (predicted[i] - measured) * (predicted[i] - measured);
    }
    const double actual = std::log(samples[chosen - predicted.begin()].microseconds) - best;
    total.loss += regret / weights + kErrorWeight * error / static_cast<double>(samples.size());
    total.mean_regret += actual / static_cast<double>(shapes.size());
    total.worst_regret = std::max(total.worst_regret, actual);
  }
  return total;
}

/// Random local search, a few parameters at a time. A sweep of W4A8 alone fits only its kernels.
Calibration fit(const std::vector<Shape>& shapes, Calibration best, int iterations) {
  Calibration trial = best;
  std::vector<float*> parameters;
  const auto is_swept = [&](Format format) {
    return std::ranges::any_of(shapes,
                               [&](const Shape& shape) { return shape.request.format == format; });
  };
  for (int index = 0; index < kKernelCount; ++index) {
    if (!is_swept(kKernels.at(index).format)) continue;
    Calibration::Kernel& kernel = trial.kernels.at(index);
    parameters.insert(parameters.end(), {&kernel.launch, &kernel.tile, &kernel.stage});
    if (kKernels.at(index).splits()) {
      parameters.insert(parameters.end(), {&kernel.crowding, &kernel.summing});
    }
  }
  if (is_swept(Format::fp8)) {
    for (Calibration::Pairing& pairing : trial.pairings) {
      parameters.insert(parameters.end(), {&pairing.launch, &pairing.l2_bytes, &pairing.throttle});
    }
    for (const auto& [name, member] : kShared) parameters.push_back(&(trial.*member));
  }

  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  double least = score(shapes, best).loss;
  for (int iteration = 0; iteration < iterations; ++iteration) {
    trial = best;
    const float step = 0.05F * std::exp(normal(random));
    for (auto changes = 1 + random() % 3; changes > 0; --changes) {
      *parameters[random() % parameters.size()] *= std::exp(step * normal(random));
    }
    if (const double loss = score(shapes, trial).loss; loss < least) {
      least = loss;
      best = trial;
    }
  }
  return best;
}

void print(const Calibration& calibration) {
  std::cout << std::showpoint << std::setprecision(4)
            << "// Printed by tools/fit_cost_model.cpp, from times on an H100 80GB HBM3.\n"
            << "#include \"plan/cost_model.hpp\"\n\nnamespace octavo::plan {\n\n"
            << "// NOLINTBEGIN(modernize-use-std-numbers)\n"
            << "const Calibration kH100Calibration = {\n";
  for (const auto& [name, member] : kShared) {
    std::cout << "    ." << name << " = " << calibration.*member << "F,\n";
  }
  std::cout << "    .pairings = {{\n";
  for (const auto [launch, l2_bytes, throttle] : calibration.pairings) {
    std::cout << "        {" << launch << "F, " << l2_bytes << "F, " << throttle << "F},\n";
  }
  std::cout << "    }},\n    .kernels = {{\n";
  for (int index = 0; index < kKernelCount; ++index) {
    const auto [launch, tile, stage, crowding, summing] = calibration.kernels.at(index);
    std::cout << "        {" << launch << "F, " << tile << "F, " << stage << "F, " << crowding
              << "F, " << summing << "F},  // " << describe(kKernels.at(index)) << '\n';
  }
  std::cout
      << "    }},\n};\n// NOLINTEND(modernize-use-std-numbers)\n\n}  // namespace octavo::plan\n";
}

}  // namespace
}  // namespace octavo::plan

int main(int argc, char** argv) try {
  using namespace octavo::plan;
  const std::span arguments(argv, argc);
  std::ifstream sweep(argc > 1 ? arguments[1] : "");
  const std::vector<Shape> shapes = read_sweep(sweep);
  if (shapes.empty()) {
    std::cerr << "usage: fit_cost_model SWEEP [ITERATIONS], with a sweep of the current kernels\n";
    return 2;
  }
  const Calibration fitted =
      fit(shapes, kH100Calibration, argc > 2 ? std::stoi(arguments[2]) : 50000);
  const Score result = score(shapes, fitted);
  std::cerr << shapes.size() << " shapes; chosen over best time: mean "
            << std::exp(result.mean_regret) << ", worst " << std::exp(result.worst_regret) << '\n';
  print(fitted);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
