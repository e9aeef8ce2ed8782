/// Answers with an entry for each token of a text. Include it after every standard header.
#pragma once

#include <string>
#include <string_view>

#include "Server/Fields.h"
#include "Server/Http/Call.h"

import Keel.Chat;
import Keel.Formats;

namespace keel::server {

std::string tokenize(const Fields& request, std::string_view model, const Tokenizer& tokenizer, bool lowercase = false);
/// Throws QueueFull as the service does.
std::string score(const Fields& request, std::string_view model, Service& service, const Call& call);

}  // namespace keel::server
