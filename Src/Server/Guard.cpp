#include "Server/Guard.h"

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <utility>

#include "Common/Require.h"
#include "Server/Http/Socket.h"

namespace keel::server {
namespace {

std::string lowercase(std::string text) {
    for (char& character : text) {
        if (character >= 'A' && character <= 'Z') character += 'a' - 'A';
    }
    return text;
}

/// Without its port, which tunnels and containers change, and without the brackets of an IPv6 address.
std::string nameOfHost(std::string host) {
    const std::size_t colon = host.find_last_not_of("0123456789");
    if (colon != std::string::npos && host[colon] == ':' && kindOfAddress(host) == AddressKind::Name)
        host.resize(colon);
    if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
    return lowercase(std::move(host));
}

bool allows(const std::vector<std::string>& list, const std::string& entry) {
    return std::ranges::any_of(list, [&](const std::string& allowed) { return allowed == entry || allowed == "*"; });
}

/// The time that it takes depends only on the length of the guess.
bool matchesSecret(std::string_view guess, std::string_view secret) {
    volatile std::size_t difference = guess.size() ^ secret.size();
    for (std::size_t i = 0; i < guess.size(); ++i)
        difference = difference | static_cast<unsigned char>(guess[i] ^ secret[i % secret.size()]);
    return difference == 0;
}

}  // namespace

Guard::Guard(GuardOptions options)
    : options_(std::move(options)), isLoopback_(kindOfAddress(options_.address) == AddressKind::Loopback) {
    require(isLoopback_ || options_.apiKey,
            "{} can be reached from other machines, so it needs an API key: set KEEL_API_KEY, or give --api-key-file",
            options_.host);
    if (const auto& key = options_.apiKey) {
        // cpp-httplib decodes percent signs in headers.
        const auto isSafe = [](char character) { return character > ' ' && character <= '~' && character != '%'; };
        require(!key->empty() && std::ranges::all_of(*key, isSafe),
                "an API key must be one word of ASCII characters, with no percent sign");
    }
    for (std::string& origin : options_.allowedOrigins) {
        if (origin.ends_with('/')) origin.pop_back();
        const std::size_t scheme = origin.find("://");
        require(origin == "*" || (scheme != std::string::npos && origin.rfind('/') == scheme + 2),
                "expected an origin such as https://example.com or http://localhost:3000, found '{}'", origin);
        origin = lowercase(origin);
    }
    options_.allowedHosts.insert(options_.allowedHosts.end(), {"localhost", options_.host});
    for (std::string& host : options_.allowedHosts) {
        require(host.find('/') == std::string::npos, "expected a host's name such as example.com, found '{}'", host);
        host = nameOfHost(host);
    }
}

void Guard::checkHost(const Call& call) const {
    const std::optional<std::string> host = call.header("Host");
    if (!host) return;  // No browser leaves it out.
    const std::string name = nameOfHost(*host);
    const AddressKind kind = kindOfAddress(name);
    if (kind == AddressKind::Loopback || (kind == AddressKind::Other && !isLoopback_)) return;
    if (!allows(options_.allowedHosts, name))
        throw HttpError(403, "this server does not answer to that Host (see --allow-host)", "host_not_allowed");
}

Headers Guard::checkOrigin(const Call& call) const {
    const std::optional<std::string> origin = call.header("Origin");
    if (!origin || origin == "http://" + call.header("Host").value_or("")) return {};
    if (!allows(options_.allowedOrigins, lowercase(*origin)))
        throw HttpError(403, "pages of that Origin may not call this server (see --allow-origin)",
                        "origin_not_allowed");
    return {
        {"Access-Control-Allow-Origin", *origin}, {"Access-Control-Expose-Headers", "Retry-After"}, {"Vary", "Origin"}};
}

void Guard::checkKey(const Call& call) const {
    if (!options_.apiKey) return;
    constexpr std::string_view scheme = "bearer ";
    const std::string given = call.header("Authorization").value_or("");
    if (lowercase(given.substr(0, scheme.size())) != scheme)
        throw HttpError(401, "this server needs an API key, as 'Authorization: Bearer KEY'", "invalid_api_key");
    if (!matchesSecret(std::string_view{given}.substr(scheme.size()), *options_.apiKey))
        throw HttpError(401, "the API key is wrong", "invalid_api_key");
}

}  // namespace keel::server
