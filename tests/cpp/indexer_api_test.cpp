// The indexer's public C++ API, on each device.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "arena.hpp"
#include "octavo/octavo.hpp"
#include "reference/element.hpp"

namespace octavo::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

class IndexerApi : public Arena {
 protected:
  Matrix list(std::initializer_list<int> values) {
    const Matrix result = matrix(DType::int32, 1, std::ssize(values));
    std::ranges::copy(values, static_cast<int*>(result.data));
    return result;
  }

  /// Two rows of two heads, of which only the first has a positive product with any key.
  indexer::Queries queries() {
    return {filled(DType::fp8, 4, 16, [](int row) { return row % 2 == 0 ? 1 : -1; }),
            filled(DType::bf16, 2, 2, [](int row) { return row == 0 ? 1 : -1; })};
  }
};

TEST_P(IndexerApi, StoresGathersScoresAndSelects) {
  const indexer::Cache cache{take(std::size_t{2} * 4 * 20).data(), 2, 4, 16};
  const Matrix keys = filled(DType::fp32, 6, 16, [](int row) { return 448 << (row * 5 % 6); });
  indexer::store(keys, list({4, 5, 6, 7, 0, 1}), cache, {}, context());

  const Matrix table = list({1, 0});
  const Matrix codes = matrix(DType::fp8, 6, 16);
  const Matrix scales = matrix(DType::fp32, 6, 1);
  indexer::gather(cache, table, list({0, 6}), codes, scales, context());
  const Matrix scores = matrix(DType::fp32, 2, 6);
  indexer::score(queries(), indexer::RaggedKeys{codes, scales, list({0, 2}), list({6, 9})}, scores,
                 {.by_key = true}, context());

  const indexer::Queries asked = queries();
  const indexer::PagedKeys paged{cache, list({6}), table};
  const Matrix best = matrix(DType::int32, 2, 2);
  indexer::select(asked, paged, best, take(indexer::select_workspace_bytes(asked, paged), 1), {},
                  context());
  synchronize();
  EXPECT_FLOAT_EQ(reference::load(scores, 0, 1), 16 * 448 * 32);
  EXPECT_FLOAT_EQ(reference::load(scores, 1, 2), -16 * 448 * 16);
  EXPECT_THAT(reference::load(scores, 1, 1), testing::IsNan());
  EXPECT_THAT(std::span(static_cast<const int*>(best.data), 4), ElementsAre(1, 2, 0, 5));
}

TEST_P(IndexerApi, RefusesAShortWorkspaceAndUnalignedKeys) {
  const indexer::Queries asked = queries();
  indexer::RaggedKeys keys{matrix(DType::fp8, 6, 16), matrix(DType::fp32, 6, 1), list({0, 0}),
                           list({6, 6})};
  const Matrix best = matrix(DType::int32, 2, 2);
  const auto select = [&] { indexer::select(asked, keys, best, take(8), {}, context()); };
  EXPECT_THAT(select, ThrowsMessage<InvalidArgument>(HasSubstr("workspace: expected")));
  keys.codes.data = take(96, 8).data();
  EXPECT_THAT(select, ThrowsMessage<InvalidArgument>(HasSubstr("keys.codes: expected contiguous")));
}

INSTANTIATE_TEST_SUITE_P(Devices, IndexerApi, testing::Values(DeviceKind::cpu, DeviceKind::cuda));

TEST(IndexerWorkspace, StaysUnderItsLimit) {
  alignas(16) static constexpr int kUnread = 0;
  for (const std::int64_t count : {4096, 131'072, 1'000'003, 20'000'000}) {
    const indexer::Queries queries{{&kUnread, DType::fp8, std::int64_t{2048} * 64, 128},
                                   {&kUnread, DType::fp32, 2048, 64}};
    const ConstMatrix list{&kUnread, DType::int32, 1, 2048};
    const indexer::RaggedKeys keys{
        {&kUnread, DType::fp8, count, 128}, {&kUnread, DType::fp32, count, 1}, list, list};
    EXPECT_THAT(indexer::select_workspace_bytes(queries, keys),
                testing::AllOf(testing::Ge(4 * count), testing::Le(120'000'000)));
    EXPECT_LT(indexer::select_workspace_bytes(queries, keys, {.max_length = 1000}), 9'000'000);
  }
}

}  // namespace
}  // namespace octavo::test
