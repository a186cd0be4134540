// The MoE layer's first and last steps.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/blocks.hpp"
#include "cpu/threads.hpp"

namespace octavo::cpu {

void run(const DispatchStep& step, const Host& host) {
  step.sort_on_host();
  const RowKernels& kernels = host.kernels.rows;
  const std::int64_t choices = step.ids.cols;
  for_each_range(host.executor, step.ids.rows * choices, step.x.cols,
                 [&](std::int64_t first, std::int64_t end) {
                   std::vector<float> values(has_codes(step.out) ? 0 : step.x.cols);
                   for (std::int64_t i = first; i < end; ++i) {
                     const std::int32_t row = step.rows[i];
                     if (row < 0) continue;
                     if (has_codes(step.out)) {
                       quantize_row(slice_rows(step.x, i / choices, 1), step.out, row, {}, kernels);
                     } else {
                       kernels.load(step.x, {i / choices}, values);
                       kernels.store(step.out.codes, {row}, values);
                     }
                   }
                 });
}

void run(const CombineStep& step, const Host& host) {
  const RowKernels& kernels = host.kernels.rows;
  const std::int64_t choices = step.weights.cols;
  for_each_range(host.executor, step.out.rows, choices * step.out.cols,
                 [&](std::int64_t first, std::int64_t end) {
                   std::vector<float> sums(step.out.cols);
                   std::vector<float> products(step.out.cols);
                   for (std::int64_t token = first; token < end; ++token) {
                     std::ranges::fill(sums, 0.0F);
                     for (std::int64_t choice = 0; choice < choices; ++choice) {
                       const std::int32_t row = step.rows[token * choices + choice];
                       if (row < 0) continue;
                       float weight = 0;
                       kernels.load(step.weights, {token, choice}, {&weight, 1});
                       kernels.load(step.products, {row}, products);
                       kernels.add_weighted(sums, products.data(), weight);
                     }
                     kernels.store(step.out, {token}, sums);
                   }
                 });
}

}  // namespace octavo::cpu
