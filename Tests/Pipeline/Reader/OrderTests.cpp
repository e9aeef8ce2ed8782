#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <iterator>
#include <map>
#include <numeric>
#include <set>
#include <sstream>
#include <string>
#include <variant>
#include <vector>

#include "Pipeline/Operators/Reader/ReadingOrder.h"
#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test.Batches;

namespace keel::test {
namespace {

using Items = std::vector<std::uint64_t>;

Items itemsOf(const OperatorArguments& arguments, std::uint64_t items, std::uint64_t seed, std::uint64_t first,
              std::uint64_t count, std::size_t batchSize = 1) {
    const OperatorSpec spec{.arguments = arguments};
    const pipeline::ReadingOrder order{{spec, batchSize, {}}, items};
    Items found(count);
    for (std::uint64_t i = 0; i < count; ++i) found[i] = order.itemOf(first + i, seed);
    return found;
}

Items sorted(Items items) {
    std::ranges::sort(items);
    return items;
}

Items upTo(std::uint64_t count) {
    Items items(count);
    std::iota(items.begin(), items.end(), 0);
    return items;
}

TEST_CASE("Shards are read and padded in DALI's order", "[pipeline][reader]") {
    const std::string file = sourcePath("Tests/Data/Pipeline/Reader/orders.txt");
    std::istringstream lines{readFile(file)};
    int cases = 0;
    for (std::string line; std::getline(lines, line); ++cases) {
        CAPTURE(line);
        std::istringstream numbers{line};
        int files = 0, shards = 0, shard = 0, sticks = 0, pads = 0, batchSize = 0, padded = 0;
        numbers >> files >> shards >> shard >> sticks >> pads >> batchSize >> padded;
        const std::vector<double> expected{std::istream_iterator<double>{numbers}, {}};

        PipelineGraph graph;
        graph.output(graph.add<2>("readers__File", {},
                                  {{"name", "reader"},
                                   {"files", std::vector(files, file)},
                                   {"num_shards", shards},
                                   {"shard_id", shard},
                                   {"stick_to_shard", sticks},
                                   {"pad_last_batch", pads}})[1]);
        Pipeline pipeline{graph, {.batchSize = batchSize, .threads = 1, .async = false}};
        std::vector<double> labels;
        while (labels.size() < expected.size()) {
            pipeline.run();
            std::ranges::copy(fetch(pipeline)[0].values(), std::back_inserter(labels));
        }
        CHECK(labels == expected);
        const ReaderInfo info = pipeline.readerInfo("reader");
        CHECK(std::vector<std::int64_t>{info.samples, info.paddedSamples, info.shards, info.shard, info.sticksToShard,
                                        info.padsLastBatch} ==
              std::vector<std::int64_t>{files, padded, shards, shard, sticks, pads});
    }
    CHECK(cases == 168);
}

TEST_CASE("Shuffled shards cover each epoch once between them, whatever their seeds", "[pipeline][reader]") {
    const std::string shuffle = GENERATE("random_shuffle", "shuffle_after_epoch");
    constexpr std::uint64_t items = 103, shards = 4, largest = 26, length = 30;
    std::set<Items> orders, members;
    for (const std::uint64_t epoch : {0ULL, 1ULL, 2ULL, 1ULL << 40 | 3}) {
        Items all;
        for (std::uint64_t shard = 0; shard < shards; ++shard) {
            const OperatorArguments arguments{
                {shuffle, true}, {"num_shards", shards}, {"shard_id", shard}, {"pad_last_batch", true}};
            Items own = itemsOf(arguments, items, shard, epoch * length, length, 5);
            own.erase(std::unique(own.begin() + largest - 2, own.end()), own.end());
            CHECK(sorted(own).back() - sorted(own).front() > 2 * largest);
            std::ranges::copy(own, std::back_inserter(all));
            orders.insert(own);
            members.insert(sorted(own));
        }
        CHECK(sorted(all) == upTo(items));
    }
    CHECK(orders.size() == 4 * shards);
    CHECK(members.size() == (shuffle == "random_shuffle" ? shards : 4 * shards));
}

TEST_CASE("A shuffling reader that moves from shard to shard reads everything once a lap", "[pipeline][reader]") {
    const OperatorArguments arguments{{"random_shuffle", true}, {"num_shards", 3}, {"shard_id", 2}};
    for (const std::uint64_t items : {3, 4, 50, 1000}) {
        CHECK(sorted(itemsOf(arguments, items, 1, 0, items)) == upTo(items));
        CHECK(sorted(itemsOf(arguments, items, 1, 7 * items, items)) == upTo(items));
    }
    CHECK(itemsOf(arguments, 50, 1, 0, 50) != itemsOf(arguments, 50, 1, 50, 50));
    CHECK(itemsOf(arguments, 50, 1, 0, 50) != itemsOf(arguments, 50, 2, 0, 50));
}

TEST_CASE("Every order of a shuffle is as likely as the next", "[pipeline][reader]") {
    constexpr int orders = 24, expected = 200;
    std::map<Items, int> counts;
    for (std::uint64_t epoch = 0; epoch < std::uint64_t{orders} * expected; ++epoch) {
        ++counts[itemsOf({{"random_shuffle", true}}, 4, 1, 4 * epoch, 4)];
    }
    double chiSquared = 0;
    for (const auto& [order, count] : counts) chiSquared += (count - expected) * (count - expected) / double{expected};
    CHECK(counts.size() == orders);
    CHECK(chiSquared < 49.7);  // The 99.9th percentile for 23 degrees of freedom.
}

}  // namespace
}  // namespace keel::test
