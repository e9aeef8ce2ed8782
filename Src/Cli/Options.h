/// The ways to read a value, and the groups of options, that several commands share.
#pragma once

#include <CLI/CLI.hpp>
#include <charconv>
#include <limits>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include "Common/Format.h"

#include "Cli/Arguments.h"

namespace keel::cli {

/// CLI11 would read a leading zero as octal.
template <class T>
CLI::Validator within(T lowest, T highest = std::numeric_limits<T>::max()) {
    const auto check = [=](std::string& text) -> std::string {
        T value{};
        const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
        if (error != std::errc{} || *end != '\0' || !(value >= lowest && value <= highest)) {
            const bool isBounded = highest != std::numeric_limits<T>::max();
            return formatted("expected a number from {}{}, found {}", lowest,
                             isBounded ? formatted(" to {}", highest) : " up", text);
        }
        text = formatted("{}", value);
        return {};
    };
    return {check, ""};
}

/// CLI11 would take an empty text for none.
CLI::Option* addText(CLI::App& command, const char* name, std::optional<std::string>& to, const char* description);

/// One value each time that it is given, so that it cannot swallow the model's name.
template <class T>
CLI::Option* addRepeatable(CLI::App& command, const char* name, std::vector<T>& to, const char* description) {
    return command.add_option(name, to, description)->allow_extra_args(false);
}

void addModel(CLI::App& command, Arguments& to);
void addAdapter(CLI::App& command, Arguments& to);
void addDeviceAndSizes(CLI::App& command, Arguments& to);
void addPlanning(CLI::App& command, Arguments& to);
void addReplay(CLI::App& command, Arguments& to);
void addRunning(CLI::App& command, Arguments& to);
void addCache(CLI::App& command, Arguments& to);
void addSpeculation(CLI::App& command, Arguments& to);
void addImageMemory(CLI::App& command, Arguments& to);
void addChatTemplate(CLI::App& command, Arguments& to);
CLI::Option* addBudget(CLI::App& command, Arguments& to, const char* description);

/// All the options of `keel train`.
void addTrain(CLI::App& command, Arguments& to);
/// `--train`, and the options of `keel train` that it brings to `keel footprint`.
void addTrainingFootprint(CLI::App& command, Arguments& to);

}  // namespace keel::cli
