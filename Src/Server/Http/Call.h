/// What passes between the HTTP server and the code that answers its requests.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace keel::server {

/// nginx's status for a request whose client has gone. It is counted, but never read.
inline constexpr int clientHasGone = 499;
/// How long a request that waits may go without asking whether it is still wanted.
inline constexpr std::chrono::milliseconds timeToNoticeDisconnect{200};

struct HttpError : std::runtime_error {
    HttpError(int itsStatus, const std::string& message, const char* itsCode = nullptr)
        : std::runtime_error(message), status(itsStatus), code(itsCode) {}

    int status;
    const char* code;  ///< OpenAI's name for it, if it has one.
};

/// A request's body. Those that are held at one time have a budget, so let go of it before a long wait.
class Body {
public:
    static constexpr std::size_t mostBytes = std::size_t{8} << 20;

    Body() = default;
    Body(Body&& other) noexcept : text_(std::move(other.text_)), charged_(std::exchange(other.charged_, 0)) {}
    ~Body();

    /// Throws HttpError if the body, or all of them together, would be too large.
    void append(std::string_view more);
    static void requireFits(std::size_t bytes);

    const std::string& text() const noexcept { return text_; }

private:
    std::string text_;
    std::size_t charged_ = 0;
};

/// A request whose headers have arrived. It lasts until its answer has been sent.
class Call {
public:
    virtual const std::string& method() const = 0;
    virtual const std::string& path() const = 0;
    /// A header that is repeated has its values joined by commas.
    virtual std::optional<std::string> header(const char* name) const = 0;
    /// Of a POST. Throws HttpError.
    virtual Body readBody() = 0;
    /// Throws HttpError if the client has gone, or the server has been told to cancel its work.
    virtual void requireWanted() const = 0;

protected:
    ~Call() = default;
};

using Headers = std::vector<std::pair<std::string, std::string>>;

/// Sends at once, and says whether the client is still there.
using Send = std::function<bool(std::string_view)>;

struct Answer {
    std::string body;
    const char* type = "application/json";
    int status = 200;
    Headers headers;
    /// Writes the body piece by piece instead, after the headers have been sent.
    std::function<void(const Send&)> stream;
};

/// It is called on many threads at once.
class Responder {
public:
    virtual Answer answer(Call& call) = 0;
    /// For a request too damaged to become a call.
    virtual Answer reject(const HttpError& error) = 0;

protected:
    ~Responder() = default;
};

}  // namespace keel::server
