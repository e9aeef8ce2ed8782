/// An encoder's result for one input, as members of a JSON object. Include it after every standard header.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

import Keel.Models;

namespace keel::server {

std::string describe(std::span<const float> vector, bool inBase64);
std::string describe(std::span<const TokenVector> tokens, bool inBase64);
/// The likeliest `top` labels, or a regression's first values.
std::string describe(const Classification& answer, const ClassLabels& labels, std::size_t top);
std::string describe(std::span<const Entity> entities, std::string_view text);

}  // namespace keel::server
