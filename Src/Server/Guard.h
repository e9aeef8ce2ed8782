#pragma once

#include <optional>
#include <string>
#include <vector>

#include "Server/Http/Call.h"

namespace keel::server {

struct GuardOptions {
    std::string host;     ///< As the user named it.
    std::string address;  ///< The same, in numbers.
    std::optional<std::string> apiKey;
    /// In either list, "*" allows all.
    std::vector<std::string> allowedOrigins;
    std::vector<std::string> allowedHosts;
};

/// Decides who may call. Any web page can make its visitor's browser call a local server, so loopback is no proof.
class Guard {
public:
    /// Throws std::invalid_argument if the options would leave the server open to a network, or could never match.
    explicit Guard(GuardOptions options);

    // Each of these throws HttpError to refuse the call.

    /// A page whose own name has been pointed at this machine, by DNS rebinding, still sends that name.
    void checkHost(const Call& call) const;
    /// Returns the headers that let a page of an allowed origin read the answer.
    Headers checkOrigin(const Call& call) const;
    void checkKey(const Call& call) const;

private:
    GuardOptions options_;
    bool isLoopback_;
};

}  // namespace keel::server
