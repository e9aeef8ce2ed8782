// A number that an application fills in may be anything. It is used, or refused as an invalid argument.

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "Support/Caps.h"
#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

using Refusal = std::invalid_argument;

/// Calls `check` with each extreme in place of the member's own value.
template <class T>
void vary(T& member, const std::function<void()>& check) {
    using Limits = std::numeric_limits<T>;
    const T usual = member;
    for (const T value : {T{0}, T{-1}, Limits::min(), Limits::max(), T{Limits::max() >> 10}}) {
        CAPTURE(value);
        member = value;
        check();
    }
    member = usual;
}

template <class T>
void vary(std::optional<T>& member, const std::function<void()>& check) {
    const std::optional<T> usual = member;
    vary(member.emplace(), check);
    member = usual;
}

/// A check that `work` ends or is refused, and costs little either way.
std::function<void()> usedOrRefused(const std::function<void()>& work) {
    return [work] {
        const Caps caps;
        try {
            work();
        } catch (const Refusal& error) {
            CHECK(std::string{error.what()}.size() > 20);
        }
    };
}

ModelConfig configOf(const std::string& name) {
    return ModelConfig::read(sourcePath("Tests/Data/Models/" + name));
}

DeviceSpec eitherTarget() {
    return GENERATE(DeviceSpec::named("h100"), CpuExecutionContext::describe(2));
}

}  // namespace

TEST_CASE("What a family gives is held to the limits", "[limits]") {
    ModelSpec spec = configOf(GENERATE("gpt2", "gemma3", "bert", "vit")).spec();
    const std::vector<ModelFamily> families{{.modelTypes = {"own"}, .read = [&](const JsonValue&) { return spec; }}};
    const auto refuse = [&](const std::string& name, auto& member) {
        vary(member, [&] {
            CHECK_REFUSED(ModelConfig::fromJson(R"({"model_type": "own"})", families), Refusal, name + " is ");
        });
    };
    refuse("layers", spec.layers);
    if (spec.decoder) {
        refuse("vocabulary", spec.decoder->vocabulary);
        refuse("contextLimit", spec.decoder->contextLimit);
        refuse("window", spec.decoder->window);
    } else if (spec.textEncoder) {
        refuse("vocabulary", spec.textEncoder->vocabulary);
        refuse("contextLimit", spec.textEncoder->contextLimit);
        refuse("segments", spec.textEncoder->segments);
    } else {
        refuse("image.channels", spec.imageEncoder->image.channels);
        refuse("image.height", spec.imageEncoder->image.height);
        refuse("image.width", spec.imageEncoder->image.width);
        refuse("tokens", spec.imageEncoder->tokens);
    }
}

TEST_CASE("A model's options and target may hold any numbers", "[limits]") {
    DeviceSpec target = eitherTarget();
    const Quantization format = GENERATE(Quantization::None, Quantization::Int4);

    GeneratorOptions decoding{.quantization = format};
    const auto planDecoder = usedOrRefused([&] { Generator::footprint(target, configOf("gemma3"), decoding); });
    vary(decoding.context, planDecoder);
    vary(decoding.sequences, planDecoder);
    vary(decoding.cacheTokens, planDecoder);
    vary(decoding.chunk, planDecoder);
    vary(target.architecture, planDecoder);
    vary(target.multiprocessors, planDecoder);

    TextEncoderOptions text{.quantization = format};
    const auto planText = usedOrRefused([&] { TextEncoder::footprint(target, configOf("bert"), text); });
    vary(text.context, planText);
    vary(text.sequences, planText);
    vary(text.chunk, planText);

    ImageEncoderOptions image{.quantization = format};
    vary(image.batch, usedOrRefused([&] { ImageEncoder::footprint(target, configOf("vit"), image); }));
}

TEST_CASE("An operation's options may hold any numbers", "[limits]") {
    const DeviceSpec target = eitherTarget();
    std::int64_t rows = 2;
    std::int64_t width = 24;
    std::int64_t count = 8;
    AttentionOptions attending{1, 1, 8, {}, Rotary{}};
    int& headSize = attending.headSize;
    using Build = std::function<Value(Graph&, const Value& x, const Value& ids)>;
    const std::vector<Build> builds{
        [&](Graph&, const Value& x, const Value&) { return linear(x, "fc", {.features = count, .norm = Norm{"n"}}); },
        [&](Graph&, const Value& x, const Value&) {
            return gatedLinear(x, "gate", "up", {.features = count, .quantization = Quantization::Int4});
        },
        [&](Graph&, const Value&, const Value& ids) { return embedding(ids, "table", {count, width}); },
        [&](Graph&, const Value& x, const Value& ids) { return rotate(x, ids, headSize, {}); },
        [&](Graph&, const Value& x, const Value& ids) { return pool(x, ids, {}); },
        [&](Graph&, const Value& x, const Value& ids) {
            return bidirectionalAttention(x, "self", ids, {attending.heads, headSize});
        },
        [&](Graph& graph, const Value& x, const Value& ids) {
            return attention(x, "self", {ids, {}, graph.input("table", DType::I32, {rows, 1}), count}, attending);
        },
        [&](Graph& graph, const Value& x, const Value& ids) {
            return sample(x, samplingInput(graph, "settings", rows), ids);
        },
        [&](Graph& graph, const Value&, const Value&) {
            return patches(graph.input("images", DType::F32, {rows, 3, width, width}), headSize, attending.heads);
        }};
    for (std::size_t operation = 0; operation < builds.size(); ++operation) {
        CAPTURE(operation);
        const auto plan = [&] {
            Graph graph{target};
            const Value x = graph.input("x", DType::BF16, {rows, width});
            graph.output("y", builds[operation](graph, x, graph.input("ids", DType::I32, {rows})));
            return Plan{graph}.footprint();
        };
        CHECK(plan().activations > 0);
        const auto check = usedOrRefused(plan);
        for (std::int64_t* const size : {&rows, &width, &count}) vary(*size, check);
        for (int* const size : {&attending.heads, &attending.kvHeads, &headSize}) vary(*size, check);
        vary(attending.window, check);
    }
}
