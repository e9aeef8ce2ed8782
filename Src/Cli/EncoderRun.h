/// What the commands that run an encoder share. Include it after every standard header.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "Cli/Running.h"

namespace keel::cli {

/// A command's model, its device, and its results as they come.
struct EncoderRun {
    /// `key` names the list of results in JSON.
    EncoderRun(const Arguments& given, std::string key);

    /// Whether images were named, in the place of a file of lines. Throws if the model `does` the other kind.
    bool takesImages(std::string_view does) const;
    /// Ends the results, after `work` has added them, with the memory that it took.
    void measure(std::size_t plannedBytes, const std::function<void()>& work);
    /// Of a line or an image, which `key` says.
    void add(const char* key, std::string_view input, const Classification& answer);

    const Arguments& arguments;
    ModelFiles files;
    ModelConfig model;
    ChosenDevice device;
    ResultStream results;
};

/// Each with the fewest digits that read back as the same float.
std::string join(std::span<const float> numbers, char separator);

void classifyImages(EncoderRun& run);
void embedImages(EncoderRun& run);

}  // namespace keel::cli
