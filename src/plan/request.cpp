#include "plan/request.hpp"

#include <algorithm>
#include <sstream>

#include "numeric/view.hpp"

namespace octavo::plan {
namespace {

const char* obstacle_to(const auto& problem) {
  if (problem.m() == 0 || problem.n() == 0 || problem.k() == 0) return "the product is empty";
  if (!tma_can_read(problem.a.codes)) return "the rows of a are not contiguous and 16-byte aligned";
  // Tiles overhang the edges, and both their coordinates and their count must fit an int.
  constexpr int kOverhang = 1024;
  if (std::max({problem.m(), problem.n(), problem.k()}) > kMaxExtent - kOverhang ||
      std::int64_t{problem.m()} * problem.n() > kMaxExtent * 32) {
    return "the matrices are too large for 32-bit tile indices";
  }
  return nullptr;
}

/// What does not depend on the format.
Request request_for(const auto& problem, const Target& target) {
  const bool capped = problem.max_sms > 0 && problem.max_sms < target.sm_count;
  return {.backend = target.backend,
          .obstacle = obstacle_to(problem),
          .m = problem.m(),
          .n = problem.n(),
          .k = problem.k(),
          .sms = capped ? problem.max_sms : target.sm_count,
          .shared_bytes = target.shared_bytes,
          .isa = target.isa,
          .capped = capped};
}

}  // namespace

bool tma_can_read(const ConstMatrix& matrix) {
  return has_aligned_rows(matrix, 16) && matrix.row_stride >= matrix.cols &&
         matrix.row_stride < kTmaPitchLimit / size_of(matrix.dtype);
}

Request Request::of(const MatmulProblem& problem, const Target& target) {
  Request request = request_for(problem, target);
  request.block_rows = static_cast<int>(problem.b.block.rows);
  request.block_cols = static_cast<int>(problem.b.block.cols);
  request.batch_invariant = problem.batch_invariant;
  if (request.obstacle != nullptr) return request;
  if (!tma_can_read(problem.b.codes)) {
    request.obstacle = "the rows of b are not contiguous and 16-byte aligned";
  } else if (!blocks_hold(32, request.block_cols, request.k)) {
    request.obstacle = "the block width is not a multiple of 32";
  }
  return request;
}

Request Request::of(const W4A8Problem& problem, const Target& target) {
  Request request = request_for(problem, target);
  request.format = Format::w4a8;
  return request;
}

bool blocks_hold(int span, std::int64_t block, int extent) {
  return block >= extent || block % span == 0;
}

bool reads_scales(const KernelShape& shape, const Request& request) {
  return blocks_hold(shape.channels_per_scale, request.block_rows, request.n) &&
         blocks_hold(shape.k_per_scale, request.block_cols, request.k);
}

Route Route::of(const Request& request, std::int64_t tiles) {
  return {.backend = request.backend,
          .isa = request.isa,
          .detour = is_gpu(request.backend) ? request.obstacle : nullptr,
          .blocks = static_cast<int>(std::min(tiles, request.capped ? request.sms : kMaxExtent)),
          .overlaps = !request.capped};
}

std::string describe_untuned(const Route& route) {
  if (route.backend == Backend::reference) return "reference";
  if (route.backend == Backend::cpu) return std::string("cpu ") + name_of(route.isa);
  std::ostringstream text;
  text << "any_layout tile=" << kAnyLayoutTile << 'x' << kAnyLayoutTile
       << " blocks=" << route.blocks << " workspace=0 (slow path: " << route.detour << ')';
  return text.str();
}

}  // namespace octavo::plan
