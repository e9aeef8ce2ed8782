/// What the functions on models and services share. Include it after every standard header.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <variant>
#include <vector>

#include "CApi/Boundary.h"

struct KeelModel {
    using Runner = std::variant<keel::Generator, keel::TextEncoder, keel::ImageClassifier>;

    const keel::ModelConfig& config() const {
        return std::visit([](const auto& kind) -> const keel::ModelConfig& { return kind.config(); }, runner);
    }

    std::unique_ptr<keel::IExecutionContext> context;
    Runner runner;
};

namespace keel::capi {

ModelFiles filesOf(const char* folder, const KeelModelOptions& given);
GeneratorOptions generatorOptionsOf(const KeelModelOptions& given);
std::unique_ptr<IExecutionContext> contextOf(const char* device, int threads, const KeelGroupOptions* group);
void writeRankMemory(KeelRankMemory* memory, const std::vector<RankMemory>& ranks, std::int32_t rank);
void writeFootprint(KeelFootprint* footprint, const Footprint& bytes, const DeviceSpec& spec);
KeelStopReason reasonOf(StopReason reason);

/// Throws unless the model is of the kind that can do this job.
template <class Runner>
Runner& runnerOf(KeelModel* model, std::string_view job) {
    if (Runner* const runner = std::get_if<Runner>(&required(model, "model")->runner)) return *runner;
    throw std::invalid_argument(formatted("a {} model cannot {}", model->config().modelType, job));
}

inline std::optional<std::int64_t> unlessZero(std::int64_t number) {
    return number != 0 ? std::optional{number} : std::nullopt;
}

inline void checkFlags(KeelFlags flags, KeelFlags known) {
    if ((flags & ~known) != 0)
        throw std::invalid_argument(formatted("the flags {:#x} are unknown to this call", flags & ~known));
}

}  // namespace keel::capi
