// Networks of one's own through keel.h. The Python tests go through the whole table of operations, which both share.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "CApi/Handles.h"
#include "Support/Files.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

struct Builder {
    explicit Builder(const std::string& target) {
        REQUIRE_OK(keelNetworkGraphCreate(target.c_str(), 1, graph.reset()));
    }

    KeelValue input(const char* name, const std::vector<std::int64_t>& shape) const {
        KeelValue value = 0;
        REQUIRE_OK(keelNetworkGraphAddInput(graph, name, KEEL_FP32, shape.data(), shape.size(), &value));
        return value;
    }
    KeelStatus tryAdd(const char* operation, const char* name, const std::vector<KeelValue>& inputs,
                      const char* options) {
        return keelNetworkGraphAddOperation(graph, operation, name, inputs.data(), inputs.size(), options, &last, 1);
    }
    KeelFootprint footprint() const {
        KeelFootprint found = KEEL_INIT(KeelFootprint);
        REQUIRE_OK(keelNetworkGraphFootprint(graph, &found));
        return found;
    }

    Handle<KeelNetworkGraph, keelNetworkGraphDestroy> graph;
    KeelValue last = 0;
};

using NetworkHandle = Handle<KeelNetwork, keelNetworkDestroy>;

}  // namespace

TEMPLATE_TEST_CASE("A network from C loads its weights and runs", "[capi][general]", Cpu, Cuda) {
    contextOn(TestType::id);
    const TemporaryFolder folder;
    const std::filesystem::path file = folder.path() / "weights.safetensors";
    HostWeights weights;
    weights.add("sum.weight", DType::BF16, {1, 1, 2}, std::vector<double>{1, 1});
    weights.add("shift", DType::F32, {1}, std::vector<double>{0.5});
    SafeTensors::write(file, weights);

    Builder made{toString(TestType::id)};
    const std::int64_t one = 1;
    KeelValue shift = 0;
    KeelValue two = 0;
    REQUIRE_OK(keelNetworkGraphAddWeight(made.graph, "shift", KEEL_FP32, &one, 1, &shift));
    REQUIRE_OK(keelNetworkGraphAddNumber(made.graph, 2, &two));
    REQUIRE_OK(made.tryAdd("convolution", "sum", {made.input("x", {1, 5, 1})},
                           R"({"features": 1, "size": 2, "bias": false, "activation": "relu"})"));
    REQUIRE_OK(made.tryAdd("multiply", nullptr, {two, made.last}, nullptr));
    REQUIRE_OK(made.tryAdd("add", nullptr, {made.last, shift}, nullptr));
    REQUIRE_OK(made.tryAdd("reshape", nullptr, {made.last}, R"({"shape": [4]})"));
    KeelValue top[2]{};
    REQUIRE_OK(keelNetworkGraphAddOperation(made.graph, "top_k", nullptr, &made.last, 1, R"({"k": 3})", top, 2));
    REQUIRE_OK(keelNetworkGraphAddOutput(made.graph, "values", top[0]));
    REQUIRE_OK(keelNetworkGraphAddOutput(made.graph, "indices", top[1]));

    KeelValueInfo info = KEEL_INIT(KeelValueInfo);
    REQUIRE_OK(keelNetworkGraphGetValue(made.graph, top[1], &info));
    CHECK((info.type == KEEL_INT32 && info.rank == 1 && info.shape[0] == 3 && info.bytes == 12));

    NetworkHandle network;
    CHECK_FAILS(keelNetworkLoad(made.graph, nullptr, network.reset()), KEEL_INVALID_ARGUMENT, "weights");
    CHECK_FAILS(keelNetworkLoad(made.graph, "absent.safetensors", network.reset()), KEEL_FAILED, "absent.safetensors");
    REQUIRE_OK(keelNetworkLoad(made.graph, file.c_str(), network.reset()));
    made.graph.reset();

    const std::vector<float> x{1, 2, -9, 10, 0};
    std::vector<float> values(3);
    std::vector<std::int32_t> indices(3);
    REQUIRE_OK(keelNetworkWrite(network, "x", x.data(), 20));
    REQUIRE_OK(keelNetworkRun(network));
    REQUIRE_OK(keelNetworkRead(network, "values", values.data(), 12));
    REQUIRE_OK(keelNetworkRead(network, "indices", indices.data(), 12));
    CHECK(values == std::vector<float>{20.5, 6.5, 2.5});
    CHECK(indices == std::vector{3, 0, 2});

    CHECK_FAILS(keelNetworkWrite(network, "x", x.data(), 16), KEEL_INVALID_ARGUMENT, "cannot write 16 bytes");
    CHECK_FAILS(keelNetworkRead(network, "values", values.data(), 8), KEEL_INVALID_ARGUMENT, "has 12 bytes, not 8");
    CHECK_FAILS(keelNetworkRead(network, "y", values.data(), 12), KEEL_INVALID_ARGUMENT, "no tensor named 'y'");
}

TEMPLATE_TEST_CASE("A network from C takes and gives memory on its device", "[capi][general]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Builder made{toString(TestType::id)};
    REQUIRE_OK(made.tryAdd("negate", nullptr, {made.input("x", {3})}, nullptr));
    REQUIRE_OK(keelNetworkGraphAddOutput(made.graph, "y", made.last));
    NetworkHandle network;
    REQUIRE_OK(keelNetworkLoad(made.graph, nullptr, network.reset()));

    const Buffer memory = context->allocate(12);
    context->upload(memory.data(), encode(DType::F32, std::vector<double>{1, -2, 3}));
    context->synchronize();
    REQUIRE_OK(keelNetworkWriteFromDevice(network, "x", memory.data(), 12, nullptr));
    REQUIRE_OK(keelNetworkRun(network));
    REQUIRE_OK(keelNetworkReadToDevice(network, "y", memory.data(), 12, nullptr));
    CHECK(download(*context, {memory.data(), DType::F32, {3}}) == std::vector<double>{-1, 2, -3});

    CHECK_FAILS(keelNetworkWriteFromDevice(network, "x", memory.data(), 8, nullptr), KEEL_INVALID_ARGUMENT, "not 8");
    CHECK_FAILS(keelNetworkReadToDevice(network, "y", nullptr, 12, nullptr), KEEL_INVALID_ARGUMENT, "'data' is null");
}

TEST_CASE("A graph from C has the footprint that C++ gives it, whatever it has refused", "[capi][general]") {
    Builder made{"h100"};
    const KeelValue x = made.input("x", {64, 784});
    const auto refuses = [&](KeelStatus status, const char* words) {
        CHECK_FAILS(status, KEEL_INVALID_ARGUMENT, words);
    };
    refuses(made.tryAdd("linear", "a", {x}, R"({"features": 8, "bais": false})"), "'linear' has no option 'bais'");
    refuses(made.tryAdd("linear", "b", {x}, R"({"features": "8"})"), "features");
    refuses(made.tryAdd("linear", "c", {x}, "{"), "the options of 'linear'");
    refuses(made.tryAdd("linear", nullptr, {x}, R"({"features": 8})"), "needs a name");
    refuses(made.tryAdd("top_k", nullptr, {x}, R"({"k": 1})"), "has 2 outputs, not 1");
    refuses(made.tryAdd("exp", nullptr, {x, x}, nullptr), "cannot take 2 inputs");
    refuses(made.tryAdd("add", nullptr, {x}, nullptr), "needs more inputs than 1");
    refuses(made.tryAdd("exp", nullptr, {0}, nullptr), "no value 0");
    refuses(made.tryAdd("expo", nullptr, {x}, nullptr), "no operation 'expo'");
    refuses(made.tryAdd(nullptr, nullptr, {x}, nullptr), "'operation' is null");
    refuses(keelNetworkGraphAddInput(made.graph, "z", 77, nullptr, 0, &made.last), "77 is not a type");
    refuses(keelNetworkGraphAddOutput(nullptr, "y", x), "'graph' is null");
    REQUIRE_OK(made.tryAdd("linear", "fc", {x}, R"({"features": 10})"));
    REQUIRE_OK(keelNetworkGraphAddOutput(made.graph, "y", made.last));

    Graph same{DeviceSpec::named("h100")};
    same.output("y", linear(same.input("x", DType::F32, {64, 784}), "fc", {.features = 10}));
    CHECK(made.footprint().peak == Plan{same}.footprint().peak());
    NetworkHandle network;
    refuses(keelNetworkLoad(made.graph, nullptr, network.reset()), "only gives a footprint");
}
