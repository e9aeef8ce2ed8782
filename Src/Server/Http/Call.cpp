#include "Server/Http/Call.h"

#include <algorithm>
#include <atomic>

#include "Common/Format.h"

namespace keel::server {
namespace {

constexpr std::size_t budgetBytes = std::size_t{128} << 20;
/// The start of a body is free, so that a few large ones cannot shut out all the usual ones.
constexpr std::size_t freeBytes = std::size_t{64} << 10;

std::atomic<std::size_t> chargedToAll = 0;

}  // namespace

Body::~Body() {
    chargedToAll -= charged_;
}

void Body::requireFits(std::size_t bytes) {
    if (bytes > mostBytes)
        throw HttpError(413, formatted("the body is larger than the limit of {} bytes", mostBytes),
                        "request_too_large");
}

void Body::append(std::string_view more) {
    const std::size_t bytes = text_.size() + more.size();
    requireFits(bytes);
    const std::size_t charge = std::max(bytes, freeBytes) - freeBytes - charged_;
    charged_ += charge;
    if (charge > 0 && (chargedToAll += charge) > budgetBytes)
        throw HttpError(429, "the server holds too many large requests; try again later", "rate_limit_exceeded");
    text_ += more;
}

}  // namespace keel::server
