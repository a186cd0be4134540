#include "plan/request.hpp"

#include <algorithm>

#include "numeric/integer.hpp"
#include "numeric/view.hpp"

namespace octavo::plan {
namespace {

constexpr int kCopyBytes = 16;
constexpr std::int64_t kPitchLimit = std::int64_t{1} << 40;  // TMA's, in bytes.

const char* obstacle_to(const Problem& problem) {
  const Weights& b = problem.b;
  if (problem.m() == 0 || problem.n() == 0 || problem.k() == 0) return "the product is empty";
  if (problem.a.codes.dtype == DType::fp32) return "the inputs are fp32 and unquantised";
  if (!has_copyable_rows(problem.a.codes)) {
    return "the rows of a are not contiguous and 16-byte aligned";
  }
  // Tiles overhang the edges, and both their coordinates and their count must fit an int.
  constexpr int kOverhang = 1024;
  if (std::max({problem.m(), problem.n(), problem.k()}) > kMaxExtent - kOverhang ||
      std::int64_t{problem.m()} * problem.n() > kMaxExtent * 32) {
    return "the matrices are too large for 32-bit tile indices";
  }
  if (!has_copyable_rows(b.codes)) return "the rows of b are not contiguous and 16-byte aligned";
  if (!has_copyable_experts(b)) return "the experts of b are not 16-byte aligned";
  // One MMA takes 32 bytes of each token, and can have only one scale.
  if (b.block.cols >= b.cols || b.block.cols * problem.operands().token_bytes() % 32 == 0) {
    return nullptr;
  }
  return problem.operands().has_quantized_tokens() ? "the block width is not a multiple of 32"
                                                   : "the block width is not a multiple of 16";
}

bool is_lone_token(const ConstMatrix& x) {
  return x.rows == 1 && size_of(x.dtype) == 2 && x.cols % 16 == 0 &&
         has_aligned_rows(x, kCopyBytes);
}

}  // namespace

bool has_copyable_rows(const ConstMatrix& matrix) {
  return has_aligned_rows(matrix, kCopyBytes) && matrix.row_stride >= matrix.cols &&
         matrix.row_stride < kPitchLimit / size_of(matrix.dtype);
}

bool has_copyable_experts(const Weights& weights) {
  const std::int64_t stride = weights.experts > 1 ? weights.code_stride : 0;
  return has_copyable_rows(weights.codes) && stride % kCopyBytes == 0 && stride >= 0 &&
         stride < kPitchLimit;
}

Request Request::of(const Problem& problem, const Target& target) {
  const bool capped = problem.max_sms > 0 && problem.max_sms < target.sm_count;
  return {.target = target,
          .obstacle = obstacle_to(problem),
          .operands = problem.operands(),
          .m = problem.m(),
          .n = problem.n(),
          .k = problem.k(),
          .block_rows = static_cast<int>(problem.b.block.rows),
          .block_cols = static_cast<int>(problem.b.block.cols),
          .records = problem.operands().description().has_records ? records::layout_of(problem.b)
                                                                  : records::Layout{},
          .has_close_scales = problem.b.four_bit.has_close_scales,
          .experts = problem.b.is_stack ? std::max(problem.experts(), 1) : 0,
          .sms = capped ? problem.max_sms : target.sm_count,
          .capped = capped,
          .batch_invariant = problem.batch_invariant,
          .awaits_quantizer = problem.a.source.rows > 0,
          .has_lone_token = is_lone_token(problem.a.source)};
}

int Request::blocks_for(std::int64_t tiles) const {
  return static_cast<int>(std::min(tiles, capped ? sms : kMaxExtent));
}

}  // namespace octavo::plan
