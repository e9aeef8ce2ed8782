module;

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <format>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

module Keel.Models;

import :Engine;

namespace keel {
namespace {

constexpr std::int64_t usualContext = 4096;
constexpr int mostSequences = 4096;
// Any colder and logits divided by it may overflow, while the draw is the greedy one all the same.
constexpr float coldestTemperature = 1e-6F;

template <class... Arguments>
void require(bool holds, std::format_string<Arguments...> message, Arguments&&... arguments) {
    if (!holds) throw std::invalid_argument(std::format(message, std::forward<Arguments>(arguments)...));
}

[[noreturn]] void refuseLogits() {
    throw std::runtime_error("the model's logits are not finite: its weights are damaged, or it overflows fp16");
}

/// One call's requests on their way through the lanes.
class Batch {
public:
    Batch(Engine& engine, std::span<const Request> requests, const std::vector<std::int32_t>& modelStopIds,
          const BatchCallback& onToken)
        : engine_(engine),
          requests_(requests),
          modelStopIds_(modelStopIds),
          onToken_(onToken),
          completions_(requests.size()),
          lanes_(engine.plan().sequences),
          requestIn_(lanes_.size()) {}

    std::vector<Completion> run() && {
        for (admit(); std::ranges::any_of(lanes_, isBusy); admit()) decodeUntilOneEnds();
        return std::move(completions_);
    }

private:
    static bool isBusy(const Lane& lane) { return lane.position >= 0; }

    std::int64_t tokensLeft(std::size_t index) const {
        const Request& request = requests_[index];
        return std::min(request.maxTokens, engine_.plan().context - std::ssize(request.prompt)) -
               std::ssize(completions_[index].ids);
    }

    StopReason limitReached(std::size_t index) const {
        return std::ssize(completions_[index].ids) == requests_[index].maxTokens ? StopReason::MaxTokens
                                                                                 : StopReason::ContextFull;
    }

    void admit() {
        for (std::size_t lane = 0; lane < lanes_.size(); ++lane) {
            for (; !isBusy(lanes_[lane]) && admitted_ < requests_.size(); ++admitted_) {
                const Request& request = requests_[admitted_];
                if (tokensLeft(admitted_) == 0) {
                    completions_[admitted_].stopReason = limitReached(admitted_);
                    continue;
                }
                Sampling sampling = request.sampling;
                if (sampling.temperature < coldestTemperature) sampling.temperature = 0;
                requestIn_[lane] = admitted_;
                lanes_[lane] = {0, static_cast<std::int32_t>(request.prompt.size() - 1), sampling};
                deliver(lane, engine_.prefill(static_cast<int>(lane), request.prompt, sampling));
            }
        }
    }

    /// The device runs a step ahead of the host. When a sequence ends, that step's token for it is dropped.
    void decodeUntilOneEnds() {
        std::int64_t steps = engine_.plan().context;
        for (std::size_t lane = 0; lane < lanes_.size(); ++lane) {
            if (isBusy(lanes_[lane])) steps = std::min(steps, tokensLeft(requestIn_[lane]));
        }
        engine_.beginSteps(lanes_);
        for (std::int64_t enqueued = 0, collected = 0; collected < steps; ++collected) {
            for (; enqueued < std::min(steps, collected + engine_.stepsInFlight()); ++enqueued) engine_.enqueueStep();
            const std::span<const std::int32_t> tokens = engine_.collectStep();
            for (std::size_t lane = 0; lane < lanes_.size(); ++lane) {
                if (isBusy(lanes_[lane]) && !deliver(lane, tokens[lane])) steps = enqueued;
            }
            if (std::ranges::none_of(lanes_, isBusy)) return;
        }
    }

    /// Returns whether the lane's sequence goes on.
    bool deliver(std::size_t lane, std::int32_t token) {
        if (token < 0) refuseLogits();
        const std::size_t index = requestIn_[lane];
        Completion& completion = completions_[index];
        completion.ids.push_back(token);
        const bool wanted = !onToken_ || onToken_(index, token);

        const auto& stopIds = requests_[index].stopIds;
        if (std::ranges::count(stopIds ? *stopIds : modelStopIds_, token) > 0) {
            completion.stopReason = StopReason::StopToken;
        } else if (!wanted) {
            completion.stopReason = StopReason::Callback;
        } else if (tokensLeft(index) == 0) {
            completion.stopReason = limitReached(index);
        } else {
            lanes_[lane].token = token;
            ++lanes_[lane].position;
            return true;
        }
        lanes_[lane] = {};
        return false;
    }

    Engine& engine_;
    std::span<const Request> requests_;
    const std::vector<std::int32_t>& modelStopIds_;
    const BatchCallback& onToken_;
    std::vector<Completion> completions_;
    std::vector<Lane> lanes_;
    std::vector<std::size_t> requestIn_;
    std::size_t admitted_ = 0;
};

}  // namespace

struct Generator::State {
    /// Marks the generator as in use, because a callback that used it too would overwrite the cache.
    auto claim() {
        if (std::exchange(busy, true)) throw std::logic_error("a generator cannot be used from its own callback");
        const auto release = [](State* state) { state->busy = false; };
        return std::unique_ptr<State, decltype(release)>{this, release};
    }

    void check(std::string_view what, std::span<const std::int32_t> ids) const {
        const std::int64_t context = engine.plan().context;
        require(std::ssize(ids) <= context, "{} has {} tokens, past the context of {} (the model allows up to {})",
                what, ids.size(), context, model.contextLimit);
        for (const std::int32_t id : ids) {
            require(id >= 0 && id < model.vocabulary, "{} has the id {}, outside the vocabulary of {}", what, id,
                    model.vocabulary);
        }
    }

    void check(const Request& request) const {
        const auto& [temperature, topK, topP, seed] = request.sampling;
        require(!request.prompt.empty(), "the prompt has no tokens");
        check("the prompt", request.prompt);
        require(request.maxTokens >= 0, "expected zero or more tokens to generate, found {}", request.maxTokens);
        require(temperature >= 0 && std::isfinite(temperature), "expected a temperature of zero or more, found {}",
                temperature);
        require(topK >= 0, "expected a top-k of zero or more, found {}", topK);
        require(topP > 0 && topP <= 1, "expected a top-p above 0 and up to 1, found {}", topP);
    }

    ModelConfig model;
    Engine engine;
    bool busy = false;
};

std::string_view toString(StopReason reason) noexcept {
    switch (reason) {
        case StopReason::StopToken: return "stopToken";
        case StopReason::MaxTokens: return "maxTokens";
        case StopReason::ContextFull: return "contextFull";
        case StopReason::Callback: return "callback";
    }
    return "unknown";
}

Generator::Generator(IExecutionContext& context, const std::filesystem::path& folder, const GeneratorOptions& options) {
    const ModelConfig model = ModelConfig::read(folder);  // First, since its errors say more about a wrong folder.
    *this = Generator{context, model, SafeTensors{folder}, options};
}

Generator::Generator(IExecutionContext& context, const ModelConfig& model, const Weights& weights,
                     const GeneratorOptions& options) {
    const DeviceSpec& target = context.getSpec();
    state_.reset(new State{model, Engine{context,
                                         model,
                                         DecoderPlan::make(target, model, resolve(target, model, options)),
                                         weights,
                                         {options.replay, options.onProgress, options.memory}}});
}

Generator::Generator(Generator&&) noexcept = default;
Generator& Generator::operator=(Generator&&) noexcept = default;
Generator::~Generator() = default;

GeneratorOptions Generator::resolve(const DeviceSpec& target, const ModelConfig& model, GeneratorOptions options) {
    const bool quantizes = options.quantization != Quantization::None;
    const DType type = options.type.value_or(quantizes && model.type == DType::F32 ? DType::BF16 : model.type);
    const std::int64_t context = options.context.value_or(std::min(model.contextLimit, usualContext));
    const std::int64_t chunk = options.chunk.value_or(target.type == DeviceType::Cpu ? 256 : 2048);
    require(isFloating(type), "expected weights of fp32, bf16 or fp16, found {}", toString(type));
    require(context > 0 && context <= model.contextLimit,
            "expected a context from 1 to the model's limit of {}, found {}", model.contextLimit, context);
    require(options.sequences > 0 && options.sequences <= mostSequences, "expected 1 to {} sequences, found {}",
            mostSequences, options.sequences);
    require(!quantizes || type != DType::F32, "quantized weights compute in bf16 or fp16, not in {}", toString(type));
    require(chunk > 0, "expected a chunk of one token or more, found {}", chunk);
    options.type = type;
    options.context = context;
    options.chunk = std::min(chunk, context);
    return options;
}

Footprint Generator::footprint(const DeviceSpec& target, const ModelConfig& model, const GeneratorOptions& options) {
    return DecoderPlan::make(target, model, resolve(target, model, options)).footprint;
}

std::optional<std::int64_t> Generator::longestContext(const DeviceSpec& target, const ModelConfig& model,
                                                      std::size_t budgetBytes, GeneratorOptions options) {
    std::int64_t fits = 0;
    for (std::int64_t fails = model.contextLimit + 1; fails - fits > 1;) {
        const std::int64_t middle = (fits + fails) / 2;
        options.context = middle;
        (footprint(target, model, options).peak() <= budgetBytes ? fits : fails) = middle;
    }
    return fits > 0 ? std::optional{fits} : std::nullopt;
}

const Footprint& Generator::footprint() const noexcept {
    return state_->engine.plan().footprint;
}

Weights Generator::weights() const noexcept {
    return state_->engine.network().weights();
}

void Generator::warmUp() {
    state_->claim()->engine.network().warmUp();
    generate({.prompt = {0}, .maxTokens = 3, .stopIds = std::vector<std::int32_t>{}});  // The host's side, too.
}

GeneratorProfile Generator::profile(std::span<const std::int32_t> prompt) {
    const auto state = state_->claim();
    state->check({{prompt.begin(), prompt.end()}});
    return state->engine.profile(prompt);
}

Completion Generator::generate(const Request& request, const TokenCallback& onToken) {
    return generateAll({&request, 1}, [&](std::size_t, std::int32_t id) { return !onToken || onToken(id); }).front();
}

std::vector<Completion> Generator::generateAll(std::span<const Request> requests, const BatchCallback& onToken) {
    const auto state = state_->claim();
    for (const Request& request : requests) state->check(request);
    return Batch{state->engine, requests, state->model.stopIds, onToken}.run();
}

std::vector<float> Generator::score(std::span<const std::int32_t> ids) {
    const auto state = state_->claim();
    state->check("the text", ids);
    std::vector<float> logProbs = state->engine.score(ids);
    if (std::ranges::any_of(logProbs, [](float logProb) { return std::isnan(logProb); })) refuseLogits();
    return logProbs;
}

}  // namespace keel
