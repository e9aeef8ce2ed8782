// Recurrent states and their snapshots, and LongRoPE: what a cache of keys alone cannot share or take back.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Support/Checks.h"

#include "Support/Requests.h"

#include "Models/MadeUpDecoder.h"

import Keel.Test.Sweep;

using namespace keel;
using namespace keel::test;

namespace {

using Counts = std::vector<std::int64_t>;

/// A generator, held to the tokens of one that computes everything afresh. It runs a pass ahead, as on a GPU.
struct Checked {
    Checked(DeviceId device, const MadeUpDecoder& model, const GeneratorOptions& options = {})
        : context(contextOn(device)),
          other(contextOn(device)),
          generator(model.on(*context, options)),
          alone(model.on(*other, {.sharePrefixes = false})) {
        detail::internalsOf(*context).runsAhead = true;
    }

    Counts prefilledTogether(const std::vector<Request>& requests) {
        Counts prefilled;
        for (const Completion& completion : generator.generateAll(requests)) {
            const Request& request = requests[prefilled.size()];
            CHECK(completion.ids == alone.generate({request.prompt, request.maxTokens, request.sampling, Ids{}}).ids);
            prefilled.push_back(completion.prefilledTokens);
            last = completion;
        }
        return prefilled;
    }

    std::int64_t prefilled(const Request& request) { return prefilledTogether({request}).front(); }

    std::unique_ptr<IExecutionContext> context;
    std::unique_ptr<IExecutionContext> other;
    Generator generator;
    Generator alone;
    Completion last;
};

Ids firstOf(const Ids& ids, std::ptrdiff_t count) {
    return {ids.begin(), ids.begin() + count};
}

Ids editedAt(Ids ids, std::size_t position) {
    ids[position] = (ids[position] + 1) % MadeUpDecoder::vocabulary;
    return ids;
}

float worstError(const std::vector<float>& found, const std::vector<float>& wanted) {
    REQUIRE(found.size() == wanted.size());
    float worst = 0;
    for (std::size_t i = 0; i < found.size(); ++i) worst = std::max(worst, std::abs(found[i] - wanted[i]));
    return worst;
}

/// With no generator, no cache and no state.
std::vector<float> scoreWhole(const MadeUpDecoder& model, const Ids& ids) {
    CpuExecutionContext context;
    Graph graph{context.getSpec()};
    const auto input = [&](const char* name) { return graph.input(name, DType::I32, {std::ssize(ids)}); };
    const Value offsets = graph.input("offsets", DType::I32, {2});
    DecoderInputs in{DType::F32, input("tokens"), input("positions")};
    in.attention = [&](const Value& qkv, std::string_view name, const AttentionOptions& options) {
        return causalAttention(qkv, name, in.positions, offsets, options);
    };
    in.deltaNet = [&](const Value& qkvz, const Value& rates, std::string_view name, const DeltaNetOptions& options) {
        return gatedDeltaNet(qkvz, rates, name, offsets, options);
    };
    const Value logits = linear(model.hidden(in), "head", {.features = MadeUpDecoder::vocabulary, .bias = false});
    graph.output("logProbs", logProbability(logits, input("targets")));

    Network network{context, Plan{graph}, model.weights()};
    Ids positions(ids.size());
    std::iota(positions.begin(), positions.end(), 0);
    network.write("tokens", ids);
    network.write("positions", positions);
    network.write("offsets", Ids{0, static_cast<std::int32_t>(ids.size())});
    network.write("targets", joined({ids.begin() + 1, ids.end()}, {0}));
    network.run();
    std::vector<float> logProbs = network.read<float>("logProbs");
    logProbs.pop_back();
    return logProbs;
}

}  // namespace

TEMPLATE_TEST_CASE("A state carries a text across chunks, steps and windows", "[states]", Cpu, Cuda) {
    const MadeUpDecoder model{GENERATE("r", "rar", "sr")};
    const int chunk = GENERATE(1, 27, 256);
    CAPTURE(model.layers, chunk);
    const auto context = contextOn(TestType::id);
    Generator generator = model.on(*context, {.context = 200, .sequences = 2, .chunk = chunk});
    generator.warmUp();
    Request request = drawnFrom(randomIds(100, 1), 100);
    request.logProbs = 0;
    const Completion completion = generator.generateAll(std::vector{drawnFrom(randomIds(9, 2), 40), request}).back();
    const Ids text = joined(request.prompt, completion.ids);
    const std::vector<float> expected = scoreWhole(model, text);
    CHECK(worstError(generator.score(text), expected) < 1e-3);
    for (std::size_t i = 0; i < 100; ++i)
        CHECK(std::abs(completion.logProbs[i].chosen.logProb - expected[99 + i]) < 1e-3);

    // The second window knows nothing of the first 50 tokens, and that matters.
    const Ids longer = joined(randomIds(50, 3), text);
    const auto ofLast50 = [](const std::vector<float>& all) { return std::vector<float>(all.end() - 50, all.end()); };
    CHECK(worstError(ofLast50(generator.score(longer, 50)), ofLast50(expected)) < 1e-3);
    CHECK(worstError(ofLast50(scoreWhole(model, longer)), ofLast50(expected)) > 1e-2);
    CHECK_FALSE(generator.profile(text).step.empty());
}

TEMPLATE_TEST_CASE("A chat's next turn starts near the end of what it repeats", "[states]", Cpu, Cuda) {
    const bool dropsReasoning = GENERATE(false, true);
    const bool isKept = GENERATE(false, true);
    CAPTURE(dropsReasoning, isKept);
    Checked chat{TestType::id, {"ra"}, {.sharePrefixes = !isKept}};
    const Ids opensReasoning{68, 69};
    Ids text = randomIds(126, 0);
    std::int64_t reusable = 0;
    for (unsigned turn = 1; turn <= 12; ++turn) {
        CAPTURE(turn);
        Request request = drawnFrom(joined(text, opensReasoning), 100);
        request.keep = isKept;
        if (isKept && turn > 1) request.continues = chat.last.sequence;
        CHECK(chat.prefilled(request) <= std::ssize(request.prompt) - reusable);

        // A kept sequence lacks only the last token that it drew.
        const std::int64_t computed = std::ssize(request.prompt) + 99;
        reusable = dropsReasoning ? (std::ssize(request.prompt) - 8) / 64 * 64 : isKept ? computed : computed / 64 * 64;
        text = dropsReasoning ? joined(text, randomIds(20, turn)) : joined(request.prompt, chat.last.ids);
        text = joined(text, randomIds(75, 100 + turn));
    }
}

TEST_CASE("Three snapshots for each conversation keep them all warm, even after a rush", "[states]") {
    constexpr unsigned chats = 8;
    const bool dropsReasoning = GENERATE(false, true);
    Checked server{Cpu::id, {"r"}, {.cacheTokens = 65536, .snapshots = 3 * chats}};
    std::vector<Ids> texts(chats);
    std::vector<std::int64_t> reusable(chats);
    for (unsigned turn = 0; turn < 6; ++turn) {
        for (unsigned i = 0; turn == 2 && i < 40; ++i) server.prefilled(drawnFrom(randomIds(100, 1000 + i)));
        for (unsigned chat = 0; chat < chats; ++chat) {
            CAPTURE(dropsReasoning, turn, chat);
            Ids& text = texts[chat];
            text = joined(text, randomIds(static_cast<int>(200 + 11 * chat), turn * chats + chat));
            const std::int64_t tokens = std::ssize(text);
            const std::int64_t prefilled = server.prefilled(drawnFrom(text, 70));
            if (turn != 2) CHECK(prefilled <= tokens - reusable[chat]);
            reusable[chat] = (tokens - 8) / 64 * 64;
            if (!dropsReasoning) text = joined(text, server.last.ids);
        }
    }
}

TEMPLATE_TEST_CASE("Requests share a system prompt through a snapshot where they part", "[states]", Cpu, Cuda) {
    const int chunk = GENERATE(100, 2048);
    const int snapshots = GENERATE(1, 12);
    CAPTURE(chunk, snapshots);
    Checked server{TestType::id, {GENERATE("ra", "r")}, {.sequences = 4, .chunk = chunk, .snapshots = snapshots}};
    detail::internalsOf(*server.context).runsAhead = GENERATE(false, true);
    const auto asking = [](unsigned system, unsigned question, const std::string& scope = "") {
        Request request = drawnFrom(joined(randomIds(330, system), randomIds(150, 100 + question)));
        request.scope = scope;
        return request;
    };
    std::vector<Request> together;
    for (unsigned i = 0; i < 20; ++i) together.push_back(asking(1, i));
    Counts expected(20, 480 - 320);
    expected.front() = 480;
    CHECK(server.prefilledTogether(together) == expected);
    CHECK(server.prefilled(asking(1, 20)) == 480 - 320);
    CHECK(server.prefilled(asking(1, 20, "other")) == 480);

    // Nobody knows where the second will part from the first, until it comes.
    CHECK(server.prefilled(asking(2, 0)) == 480);
    CHECK(server.prefilled(asking(2, 1)) > 480 - 320);
    for (unsigned i = 2; i < 6; ++i) CHECK(server.prefilled(asking(2, i)) == 480 - 320);
}

TEMPLATE_TEST_CASE("An edit to a long text starts from nearby, however full the snapshots were", "[states]", Cpu,
                   Cuda) {
    const bool isKept = GENERATE(false, true);
    Checked editor{TestType::id, {"r"}, {.sharePrefixes = !isKept}};
    const auto prefilled = [&](const Ids& text) {
        Request request = drawnFrom(text);
        request.keep = isKept;
        if (isKept && !editor.last.ids.empty()) request.continues = editor.last.sequence;
        return editor.prefilled(request);
    };
    for (unsigned i = 0; i < 12; ++i) prefilled(randomIds(125, 10 + i));

    // Its milestones are 576 tokens apart.
    const Ids text = randomIds(2700, 1);
    CHECK(prefilled(text) == 2700);
    CHECK(prefilled(editedAt(text, 2500)) == 2700 - 2304);
    CHECK(prefilled(editedAt(text, 1500)) == 2700 - 1152);
    CHECK(prefilled(editedAt(text, 1510)) == 2700 - 1472);
}

TEST_CASE("Snapshots that are in use outlast those that are not", "[states]") {
    Checked server{Cpu::id, {"ra"}, {.cacheTokens = 16384, .snapshots = 4}};
    const auto asking = [](unsigned question) { return drawnFrom(joined(randomIds(128, 1), randomIds(80, question))); };
    server.prefilledTogether({asking(2), asking(3)});
    for (unsigned round = 0; round < 4; ++round) {
        for (unsigned i = 0; i < 6; ++i) CHECK(server.prefilled(drawnFrom(randomIds(100, 100 + 6 * round + i))) == 100);
        CHECK(server.prefilled(asking(4 + round)) == 80);
    }
    CHECK(server.prefilled(drawnFrom(randomIds(100, 123))) == 100 - 64);
    CHECK(server.prefilled(drawnFrom(randomIds(100, 100))) == 100);
}

TEMPLATE_TEST_CASE("Kept states give way to a request that needs their slots", "[states]", Cpu, Cuda) {
    const int snapshots = GENERATE(0, 2);
    Checked kept{TestType::id, {"ra"}, {.context = 256, .cacheTokens = 1024, .snapshots = snapshots}};
    std::vector<Request> requests;
    for (unsigned i = 0; i < 3; ++i) {
        Request& request = requests.emplace_back(drawnFrom(randomIds(100, i), 0));
        request.keep = true;
        request.continues = kept.generator.generate(request).sequence;
        request.prompt.push_back(1);
        request.maxTokens = 8;
    }
    CHECK(kept.prefilledTogether(requests) == Counts(3, snapshots == 0 ? 101 : 1));
    CHECK(kept.generator.score(randomIds(100, 9)) == kept.alone.score(randomIds(100, 9)));
}

TEMPLATE_TEST_CASE("Wrong guesses are taken back, in a model and in its draft model", "[states]", Cpu, Cuda) {
    const auto [layers, draftLayers] =
        GENERATE(table<std::string, std::string>({{"ra", ""}, {"rap", "ra"}, {"ap", "ar"}}));
    CAPTURE(layers, draftLayers);
    GeneratorOptions options{.speculativeTokens = 7, .snapshots = GENERATE(0, 4)};
    Request request = drawnFrom(randomIds(150, 1), 200);
    if (draftLayers.empty()) {
        request.sampling.repetitionPenalty = 0.05F;
    } else {
        options.draft = MadeUpDecoder{draftLayers}.asDraft();
        request.sampling.temperature = layers == "ap" ? 6 : 1;
    }
    Checked guessing{TestType::id, {layers}, options};
    std::int64_t rowsOfDraft = 0;
    guessing.context->setActivationObserver([&](std::string_view node, const TensorView& result) {
        if (node == "layers.1r") rowsOfDraft += result.shape.rows();
    });
    guessing.prefilled(request);
    CHECK(guessing.last.acceptedTokens > 20);
    CHECK(guessing.last.acceptedTokens < guessing.last.draftedTokens);
    // Apart from padding, it reads each token once.
    if (layers == "ap") CHECK(rowsOfDraft > 350);
    CHECK(rowsOfDraft < 2 * (350 + guessing.last.draftedTokens));
}

TEMPLATE_TEST_CASE("States are in the footprint, and no request allocates one", "[states]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const MadeUpDecoder model{"rap"};
    const GeneratorOptions options{.context = 256, .sequences = 3, .draft = MadeUpDecoder{"r"}.asDraft()};
    const Footprint footprint = Generator::footprint(context->getSpec(), model.config(), options);
    Generator generator = model.on(*context, options);
    const MemoryUse loaded = context->getMemoryUse();
    CHECK(loaded.deviceBytes == footprint.total());
    generator.generateAll(std::vector(5, drawnFrom(randomIds(200, 1), 40)));
    CHECK(context->getMemoryUse().allocations == loaded.allocations);

    const auto stateOf = [&](const std::string& layers, const GeneratorOptions& given) {
        return Generator::footprint(context->getSpec(), MadeUpDecoder{layers}.config(), given).state;
    };
    const std::size_t of64 = stateOf("r", {.snapshots = 64}) - stateOf("r", {.snapshots = 0});
    CHECK(of64 >= sizeof(float) * 64 * 2 * 8 * 4);
    CHECK(stateOf("r", {.context = 1, .sequences = 65, .snapshots = 0}) == stateOf("r", {.snapshots = 64}));
    CHECK(stateOf("r", {.speculativeTokens = 7, .snapshots = 0}) == stateOf("r", {.snapshots = 7}));
    CHECK(stateOf("r", {.sequences = 3}) == stateOf("r", {.sequences = 3, .snapshots = 11}));
    CHECK(stateOf("a", {.snapshots = 64}) == stateOf("a", {}));
}

TEMPLATE_TEST_CASE("A pass that fails leaves no state to be trusted, and its requests go on", "[states]", Cpu, Cuda) {
    Checked failing{TestType::id, {"rar"}, {.sequences = 2}};
    const std::vector requests{drawnFrom(randomIds(80, 1), 20), drawnFrom(randomIds(140, 2))};
    failing.generator.submit(requests[0]);
    failing.generator.step();
    failing.generator.submit(requests[1]);
    failing.context->setActivationObserver([](std::string_view node, const TensorView&) {
        if (node == "layers.1a") throw std::range_error{"lost"};
    });
    CHECK_THROWS_AS(failing.generator.step(), std::range_error);
    failing.context->setActivationObserver({});

    const std::vector<Completion> completions = drain(failing.generator).completions;
    CHECK(completions.at(0).ids == failing.alone.generate(requests[1]).ids);
    CHECK(completions.at(1).ids == failing.alone.generate(requests[0]).ids);
}

TEMPLATE_TEST_CASE("Any failure in generating with states is survived", "[states][sweep]", Cpu, Cuda) {
    const MadeUpDecoder model{"r"};
    const ModelConfig config = model.config();
    const HostWeights weights = model.weights();
    sweep(TestType::id, [&](IExecutionContext& context) {
        Generator generator{context, config, weights, {.context = 80, .sequences = 2, .chunk = 8}};
        const Ids ids = generator.generateAll(std::vector(2, drawnFrom(randomIds(75, 1), 3))).back().ids;
        return std::vector<double>(ids.begin(), ids.end());
    });
}

TEST_CASE("Mistakes about states and shared caches are named", "[states]") {
    using Error = std::invalid_argument;
    const auto plan = [](const ModelConfig& model, const GeneratorOptions& options = {}) {
        return Generator::footprint(DeviceSpec::named("h100"), model, options);
    };
    CHECK_REFUSED(plan(MadeUpDecoder{"r"}.config(), {.snapshots = -1}), Error, "0 to 16384 snapshots, found -1");
    CHECK_REFUSED(plan(MadeUpDecoder{"r"}.config([](DecoderSpec& spec) { spec.isRecurrent = false; })), Error,
                  "'layers.0r' calls deltaNet, so its decoder must set isRecurrent");
    CHECK_REFUSED(plan(MadeUpDecoder{"r"}.config([](DecoderSpec& spec) {
                      spec.hidden = [once = spec.hidden](const DecoderInputs& in) { return once(in) + once(in); };
                  })),
                  Error, "would share a state");

    const auto lastSharing = [](const std::string& owner) {
        return MadeUpDecoder{"asa"}.config([=](DecoderSpec& spec) {
            spec.hidden = [=, hidden = spec.hidden](const DecoderInputs& in) {
                const auto attend = [&](const Value& qkv, std::string_view name, AttentionOptions options) {
                    if (name == "layers.2a") options.cacheOf = owner;
                    return in.attention(qkv, name, options);
                };
                return hidden({in.type, in.tokens, in.positions, attend});
            };
        });
    };
    CHECK_REFUSED(plan(lastSharing("layers.2a")), Error, "no earlier layer");
    CHECK_REFUSED(plan(lastSharing("layers.1s")), Error, "another window");
}

TEMPLATE_TEST_CASE("Last layers that share a cache need only the rows that are wanted", "[states]", Cpu, Cuda) {
    const MadeUpDecoder model{GENERATE("a", "s"), longRopePast(140)};
    const auto sharing = [&](bool picks) {
        return model.config([&](DecoderSpec& spec) {
            spec.hidden = [picks, hidden = spec.hidden](const DecoderInputs& in) {
                std::optional<Value> second;
                const auto attendTwice = [&](const Value& qkv, std::string_view name, AttentionOptions options) {
                    Value first = in.attention(qkv, name, options);
                    const Value again = concatenate({first, slice(qkv, 1, 16, 16)}, 1);
                    options.cacheOf = name;
                    second = in.attention(picks ? in.wanted(again) : again, "sharing", options);
                    return first;
                };
                const Value x = hidden({in.type, in.tokens, in.positions, attendTwice});
                return (picks ? in.wanted(x) : x) + second.value();
            };
        });
    };
    const auto context = contextOn(TestType::id);
    const GeneratorOptions options{.sequences = 4, .chunk = 100, .speculativeTokens = GENERATE(0, 2)};
    Generator whole{*context, sharing(false), model.weights(), options};
    Generator picking{*context, sharing(true), model.weights(), options};
    std::vector<Request> requests;
    for (const int tokens : {30, 20, 5, 250, 120, 1}) requests.push_back(drawnFrom(randomIds(tokens, tokens), 40));
    for (Request& request : requests) request.sampling.repetitionPenalty = 0.2F;
    // Its span has no row that is wanted, and lies between two that have.
    requests[1].maxTokens = 0;
    requests[1].keep = true;
    const std::vector<Completion> expected = whole.generateAll(requests);
    std::int64_t mostRows = 0;
    context->setActivationObserver([&](std::string_view node, const TensorView& result) {
        if (node == "sharing") mostRows = std::max(mostRows, result.shape.rows());
    });
    const std::vector<Completion> found = picking.generateAll(requests);
    for (std::size_t i = 0; i < requests.size(); ++i) CHECK(found[i].ids == expected[i].ids);
    CHECK(mostRows == 4 * (1 + options.speculativeTokens.value()));
}

TEMPLATE_TEST_CASE("With LongRoPE the length of a sequence chooses all of its keys", "[states]", Cpu, Cuda) {
    const MadeUpDecoder model{GENERATE("a", "ra"), longRopePast(140)};
    const auto context = contextOn(TestType::id);
    detail::internalsOf(*context).runsAhead = GENERATE(false, true);
    Generator generator = model.on(*context, {.sequences = 2, .chunk = 50, .speculativeTokens = GENERATE(0, 7)});
    const auto other = contextOn(TestType::id);
    const auto always = [&](std::vector<double> Rotary::* factors) {
        MadeUpDecoder fixed{model.layers, longRopePast(MadeUpDecoder::contextLimit)};
        fixed.rotary.shortFactors = model.rotary.*factors;
        return fixed.on(*other, {.sharePrefixes = false});
    };
    Generator whenShort = always(&Rotary::shortFactors);
    Generator whenLong = always(&Rotary::longFactors);

    const Ids text = randomIds(141, 1);
    CHECK(worstError(generator.score(firstOf(text, 140)), whenShort.score(firstOf(text, 140))) < 1e-3);
    CHECK(worstError(generator.score(text), whenLong.score(text)) < 1e-3);
    CHECK(worstError(whenShort.score(text), whenLong.score(text)) > 0.1);

    // The token after 140 is the last that a short sequence draws.
    Request request = drawnFrom(firstOf(text, 100), 41);
    request.sampling.repetitionPenalty = 0.2F;
    request.logProbs = 0;
    Completion expected = whenShort.generate(request);
    Request rest = request;
    rest.prompt = joined(request.prompt, expected.ids);
    const Completion later = whenLong.generate(rest);
    expected.logProbs.insert(expected.logProbs.end(), later.logProbs.begin(), later.logProbs.end());
    request.maxTokens = 82;
    const Completion found = generator.generateAll(std::vector{request, drawnFrom({1, 2}, 60)}).front();
    REQUIRE(found.ids == joined(expected.ids, later.ids));
    for (std::size_t i = 0; i < found.ids.size(); ++i)
        CHECK(std::abs(found.logProbs[i].chosen.logProb - expected.logProbs[i].chosen.logProb) < 1e-3);

    const Ids fresh = randomIds(141, 2);
    for (const auto [tokens, prefilled] : {std::pair{140, 140}, {141, 141}, {140, 12}, {141, 13}})
        CHECK(generator.generate(drawnFrom(firstOf(fresh, tokens), 1)).prefilledTokens == prefilled);
}
