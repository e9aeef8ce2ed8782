// What attention makes of a cache with stale or missing pages, wild indices, and values at the ends of FP8's range.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <numeric>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "Operations/Reference.h"
#include "Support/Checks.h"

import Keel.Test.Trial;

using namespace keel;
using namespace keel::reference;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;
using Size = std::int64_t;

}  // namespace

TEMPLATE_TEST_CASE("A cache of NaN gives what a cache of zeros does", "[operations]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const DType type = GENERATE(DType::F32, DType::BF16, DType::F16);
    const int headSize = GENERATE(8, 32, 64, 256, 512);
    const Quantization quantization = GENERATE(Quantization::None, Quantization::Fp8);
    Graph graph{context->getSpec()};
    const Value table = graph.input("table", DType::I32, {2, 1});
    const auto attend = [&](const std::string& pass, Size rows, const std::optional<Value>& offsets) {
        const Sequences sequences{graph.input(pass + ".positions", DType::I32, {rows}), offsets, table, 2,
                                  quantization};
        graph.output(pass, attention(graph.input(pass + ".qkv", type, {rows, Size{4} * headSize}), "self", sequences,
                                     {2, 1, headSize}));
    };
    attend("prefill", 4, graph.input("offsets", DType::I32, {3}));
    attend("decode", 2, std::nullopt);
    Network network{*context, Plan{graph}};
    network.write("table", Ids{0, 1});
    network.write("offsets", Ids{0, 1, 4});
    network.write("prefill.positions", Ids{0, 0, 1, 2});
    network.write("decode.positions", Ids{1, 3});
    for (const char* qkv : {"prefill.qkv", "decode.qkv"}) context->fillNormal(network.view(qkv), 0, 1);

    const auto resultsWith = [&](std::uint8_t fill) {
        context->fillBytes(network.view("self.cache").data, fill, network.view("self.cache").bytes());
        network.run();
        return std::pair{download(*context, network.view("prefill")), download(*context, network.view("decode"))};
    };
    CHECK((resultsWith(0xff) == resultsWith(0)));
}

TEMPLATE_TEST_CASE("A page that the cache lacks is not written, and reads as zeros", "[operations][bounds]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const int headSize = GENERATE(8, 32, 64, 512);
    const std::int32_t missing = GENERATE(-1, 2, INT32_MAX, INT32_MIN);
    const bool decoding = GENERATE(false, true);
    const Quantization quantization = GENERATE(Quantization::None, Quantization::Fp8);
    CAPTURE(headSize, missing, decoding, quantization);
    Trial trial{*context, DType::BF16};
    const Ids table{0, missing, 1, missing};
    const Size length = 3 * cachePageTokens + 2;
    const Matrix qkv = trial.random(length, Size{3} * headSize);
    const Matrix cached = quantization == Quantization::Fp8 ? roundedToFp8(qkv, headSize) : qkv;
    const Matrix stored =
        tabulate(length, qkv.width, [&](Size r, Size c) { return r / cachePageTokens % 2 == 0 ? cached(r, c) : 0; });
    const Matrix exact = attended(columns(qkv, 0, headSize), columns(stored, headSize, headSize),
                                  columns(stored, Size{2} * headSize, headSize), headSize, 1 / std::sqrt(headSize), {});

    const auto feedRows = [&](int first, int count) {
        const auto rowsOf = [&](const Matrix& all) {
            return tabulate(count, all.width, [&](Size r, Size c) { return all(first + r, c); });
        };
        Ids positions(count);
        std::iota(positions.begin(), positions.end(), first);
        const Sequences sequences{trial.indices(positions),
                                  count == 1 ? std::nullopt : std::optional{trial.indices({0, count})},
                                  trial.indices(table, {1, 4}), 2, quantization};
        trial.expect(attention(trial.input(rowsOf(qkv), trial.type()), "self", sequences, {1, 1, headSize}),
                     rowsOf(exact), Rounded::Repeatedly);
    };
    const int prompt = decoding ? 3 * cachePageTokens - 1 : length;
    feedRows(0, prompt);
    for (int position = prompt; position < length; ++position) feedRows(position, 1);
    trial.poison("self.cache");
    trial.run();
}

TEMPLATE_TEST_CASE("Attention keeps to its own memory whatever its indices hold", "[operations][bounds]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const int headSize = GENERATE(8, 32, 64, 512);
    const Size rows = GENERATE(7, 70);
    Graph graph{context->getSpec()};
    const Value qkv = graph.input("qkv", DType::BF16, {rows, Size{3} * headSize});
    const Value offsets = graph.input("offsets", DType::I32, {4});
    Sequences sequences{graph.input("positions", DType::I32, {rows}), offsets,
                        graph.input("table", DType::I32, {rows, 2}), 3,
                        GENERATE(Quantization::None, Quantization::Fp8)};
    attention(qkv, "prefill", sequences, {1, 1, headSize, {}, Rotary{}, 50});
    sequences.offsets.reset();
    attention(qkv, "decode", sequences, {1, 1, headSize, {}, Rotary{}});
    causalAttention(qkv, "uncached", sequences.positions, offsets, {1, 1, headSize});
    bidirectionalAttention(qkv, "both", offsets, {1, headSize});
    Network network{*context, Plan{graph, Placement::Guarded}};

    const Ids odd{INT32_MIN, -1, 0, 1, 2, 3, 40, 63, 64, 70, 71, 127, 128, 1 << 25, INT32_MAX};
    std::mt19937 random{1};
    for (int round = 0; round < 40; ++round) {
        for (const char* name : {"offsets", "positions", "table"}) {
            Ids values(network.view(name).shape.elements());
            std::ranges::generate(values, [&] { return odd[random() % odd.size()]; });
            network.write(name, values);
        }
        CHECK_NOTHROW(network.run());
    }
}

TEMPLATE_TEST_CASE("An FP8 cache keeps the precision of very small and very large heads", "[operations]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const int headSize = GENERATE(8, 64);
    const int rows = GENERATE(7, 20, 100);
    const double keySize = GENERATE(0x1p-9, 0x1p13);
    Trial trial{*context, GENERATE(DType::BF16, DType::F16)};
    CAPTURE(headSize, rows, keySize, toString(trial.type()));
    const Matrix sizes = tabulate(1, Size{3} * headSize, [&](Size, Size c) { return c < headSize ? 1 : keySize; });
    Matrix qkv = trial.random(rows, sizes.width) * sizes;
    qkv.values = decode(trial.type(), encode(trial.type(), qkv.values));
    const Matrix cached = roundedToFp8(qkv, headSize);
    const auto scale = static_cast<float>(0.125 / keySize);

    Ids positions(rows);
    std::iota(positions.begin(), positions.end(), 0);
    const Sequences sequences{trial.indices(positions), trial.indices({0, rows}), trial.indices({1, 0}, {1, 2}), 2,
                              Quantization::Fp8};
    trial.expect(attention(trial.input(qkv, trial.type()), "self", sequences, {1, 1, headSize, scale}),
                 attended(columns(qkv, 0, headSize), columns(cached, headSize, headSize),
                          columns(cached, Size{2} * headSize, headSize), headSize, scale),
                 Rounded::Repeatedly);
    trial.run();
}

TEMPLATE_TEST_CASE("A value beyond an FP8 cache's range spoils its own sequence and no other", "[operations]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    constexpr Size headSize = 64;
    const Size rows = GENERATE(2, 20);
    Graph graph{context->getSpec()};
    const Sequences sequences{graph.input("positions", DType::I32, {rows}),
                              {},
                              graph.input("table", DType::I32, {rows, 2}),
                              3,
                              Quantization::Fp8};
    graph.output("y",
                 attention(graph.input("qkv", DType::BF16, {rows, 3 * headSize}), "self", sequences, {1, 1, headSize}));
    Network network{*context, Plan{graph}};
    CHECK(network.view("self.cache").bytes() == 3 * 2 * 64 * (headSize + 1));

    // Queries of zero weigh the 65 values alike, of which the first 64 are a shared page of zeros.
    std::vector<double> qkv(rows * 3 * headSize);
    qkv[2 * headSize] = 57344;
    qkv[5 * headSize] = 57600;
    network.write("qkv", encode(DType::BF16, qkv));
    Ids positions{64, 64};
    Ids table{0, 1, 0, 2};
    positions.resize(rows, -1);
    table.resize(2 * rows);
    network.write("positions", positions);
    network.write("table", table);
    network.run();
    const std::vector<double> y = download(*context, network.view("y"));
    CHECK(std::abs(y[0] - 57344.0 / 65) <= 2);
    CHECK(y[1] == 0);
    CHECK_FALSE(std::isfinite(y[headSize]));
}
