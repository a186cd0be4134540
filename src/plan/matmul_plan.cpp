#include "plan/matmul_plan.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <sstream>

#include "numeric/view.hpp"
#include "plan/cost_model.hpp"

namespace octavo::plan {
namespace {

constexpr int kMaxStages = 16;

bool tma_can_read(const ConstMatrix& codes) {
  return has_aligned_rows(codes, 16) && codes.row_stride >= codes.cols &&
         codes.row_stride < kTmaPitchLimit;
}

/// Whether each aligned run of `span` indices lies within one block.
bool blocks_hold(int span, std::int64_t block, int extent) {
  return block >= extent || block % span == 0;
}

/// Why no sm90 kernel can run the problem, or null.
const char* sm90_obstacle(const MatmulProblem& problem) {
  if (problem.m() == 0 || problem.n() == 0 || problem.k() == 0) return "the product is empty";
  if (!tma_can_read(problem.a.codes)) return "the rows of a are not contiguous and 16-byte aligned";
  if (!tma_can_read(problem.b.codes)) return "the rows of b are not contiguous and 16-byte aligned";
  if (!blocks_hold(32, problem.b.block.cols, problem.k())) {
    return "the block width is not a multiple of 32";
  }
  if (problem.a.block.rows > 1 && problem.a.block.rows < problem.m()) {
    return "the blocks of a span some of its rows, but not all";
  }
  // Tiles overhang the edges, and both their coordinates and their count must fit an int.
  constexpr int kOverhang = 1024;
  if (std::max({problem.m(), problem.n(), problem.k()}) > kMaxExtent - kOverhang ||
      std::int64_t{problem.m()} * problem.n() > kMaxExtent * 32) {
    return "the matrices are too large for 32-bit tile indices";
  }
  return nullptr;
}

bool reads_scales(const KernelShape& shape, const MatmulProblem& problem) {
  return blocks_hold(shape.channels_per_scale, problem.b.block.rows, problem.n()) &&
         blocks_hold(shape.k_per_scale, problem.b.block.cols, problem.k());
}

/// The deepest ring that fits `budget` bytes, or 0.
int stages_within(const KernelShape& shape, int split, int budget, int most) {
  int stages = std::min(most, budget / stage_bytes(shape));
  while (stages > 0 && shared_layout(shape, stages, split).bytes > budget) --stages;
  return stages;
}

/// Enumerates the sm90 launches of one problem.
template <class Visit>
class Candidates {
 public:
  Candidates(const MatmulProblem& problem, int sms, bool capped, Visit visit)
      : problem_(problem), sms_(sms), capped_(capped), visit_(visit) {}

  void visit_all() {
    for (int kernel = 0; kernel < kKernelCount; ++kernel) {
      const KernelShape& shape = kKernels.at(kernel);
      if (!reads_scales(shape, problem_)) continue;
      const TileGrid grid = TileGrid::of(shape, problem_.m(), problem_.n(), problem_.k());
      if (shape.family == Family::persistent) {
        visit_persistent(kernel, grid);
      } else {
        visit_split_k(kernel, grid);
      }
    }
  }

 private:
  void visit_persistent(int kernel, const TileGrid& grid) {
    for (const Multicast multicast : {Multicast::none, Multicast::tokens, Multicast::weights}) {
      const int down = multicast == Multicast::weights ? 2 : 1;
      const int across = multicast == Multicast::tokens ? 2 : 1;
      if (grid.token_tiles < down || grid.channel_tiles < across || sms_ < down * across) continue;
      const int tiles = round_up(grid.token_tiles, down) * round_up(grid.channel_tiles, across);
      const int blocks = std::min(tiles, sms_ - sms_ % (down * across));
      visit_depths({.kernel = kernel, .multicast = multicast}, blocks, kMaxStages);
    }
  }

  void visit_split_k(int kernel, const TileGrid& grid) {
    // Splitting changes the order of the sums, and the best split depends on M.
    const int most = problem_.batch_invariant ? 1 : std::min(kMaxSplit, grid.k_blocks);
    const int tiles = grid.token_tiles * grid.channel_tiles;
    for (int split = 1; split <= most; ++split) {
      if (capped_ && tiles * split > sms_) break;
      if (split > 1 && tiles * split > 3 * sms_) break;
      const int steps = ceil_div(grid.k_blocks, split);
      visit_depths({.kernel = kernel, .split = split}, tiles * split, std::min(steps, kMaxStages));
    }
  }

  void visit_depths(Choice choice, int blocks, int most) {
    const KernelShape& shape = choice.shape();
    int previous = 0;
    for (int resident : {1, 2, 3, 4, 6}) {
      if (resident > shape.max_resident()) break;
      if (resident > 2 && !shape.swapped()) break;
      const int budget = kSharedBytesPerSm / resident - kReservedBytesPerBlock;
      choice.stages = stages_within(shape, choice.split, budget, most);
      if (choice.stages == previous || choice.stages < std::min(3, most)) continue;
      previous = choice.stages;
      emit(choice, blocks);
      if (resident == 1 && !shape.swapped() && choice.stages > 3) {
        Choice fewer = choice;
        --fewer.stages;
        if (fewer.layout().panels > choice.layout().panels) emit(fewer, blocks);
      }
    }
  }
  void emit(const Choice& choice, int blocks) {
    visit_({.backend = Backend::sm90, .blocks = blocks, .overlaps = !capped_, .choice = choice});
  }

  const MatmulProblem& problem_;
  int sms_;
  bool capped_;
  Visit visit_;
};

int usable_sms(const MatmulProblem& problem, const Target& target) {
  return problem.max_sms > 0 ? std::min(problem.max_sms, target.sm_count) : target.sm_count;
}

template <class Visit>
void for_each_plan(const MatmulProblem& problem, const Target& target, Visit visit) {
  if (target.backend == Backend::reference) return visit(MatmulPlan{});
  const int sms = usable_sms(problem, target);
  const bool capped = sms < target.sm_count;
  const char* obstacle = target.backend == Backend::sm90 ? sm90_obstacle(problem) : nullptr;
  if (target.backend == Backend::sm90 && obstacle == nullptr) {
    return Candidates(problem, sms, capped, visit).visit_all();
  }
  const std::int64_t tiles =
      std::int64_t{ceil_div(problem.m(), kAnyLayoutTile)} * ceil_div(problem.n(), kAnyLayoutTile);
  visit(MatmulPlan{.backend = Backend::sm80,
                   .detour = obstacle,
                   .blocks = static_cast<int>(std::min(tiles, capped ? sms : kMaxExtent)),
                   .overlaps = !capped});
}

}  // namespace

MatmulPlan best_plan(const MatmulProblem& problem, const Target& target) {
  MatmulPlan best;
  float least = std::numeric_limits<float>::infinity();
  for_each_plan(problem, target, [&](const MatmulPlan& plan) {
    const float cost = plan.backend == Backend::sm90
                           ? predict_microseconds(problem, plan, usable_sms(problem, target))
                           : 0;
    if (cost < least) {
      least = cost;
      best = plan;
    }
  });
  return best;
}

std::vector<MatmulPlan> all_plans(const MatmulProblem& problem, const Target& target) {
  std::vector<MatmulPlan> plans;
  for_each_plan(problem, target, [&](const MatmulPlan& plan) { plans.push_back(plan); });
  return plans;
}

std::string describe(const MatmulPlan& plan) {
  if (plan.backend == Backend::reference) return "reference";
  std::ostringstream text;
  if (plan.backend == Backend::sm80) {
    text << "sm80 any_layout tile=" << kAnyLayoutTile << 'x' << kAnyLayoutTile
         << " blocks=" << plan.blocks << " workspace=0";
    if (plan.detour != nullptr) text << " (slow path: " << plan.detour << ')';
    return text.str();
  }
  const Choice& choice = plan.choice;
  const KernelShape& shape = choice.shape();
  constexpr std::array kMulticastNames = {"none", "tokens", "weights"};
  text << "sm90 " << (shape.swapped() ? "split_k" : "persistent") << " tile=" << shape.tokens << 'x'
       << shape.channels << " scales=" << shape.channels_per_scale << 'x' << shape.k_per_scale
       << " split=" << choice.split
       << " multicast=" << kMulticastNames.at(static_cast<int>(choice.multicast))
       << " stages=" << choice.stages << " blocks=" << plan.blocks
       << " shared=" << choice.layout().bytes << " workspace=0";
  return text.str();
}

}  // namespace octavo::plan
