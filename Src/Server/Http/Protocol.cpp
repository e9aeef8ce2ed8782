// cpp-httplib parses and frames the messages. Its own sockets and threads are not used: they time each read and write
// apart, so that a client who sends a byte now and then could hold a thread for ever.

#include "Server/Http/Protocol.h"

#include <httplib.h>

#include <algorithm>
#include <cstddef>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "Common/Format.h"

namespace keel::server {
namespace {

constexpr std::size_t mostHeaderBytes = std::size_t{32} << 10;

class Wire final : public httplib::Stream {
public:
    explicit Wire(Connection& connection) : connection_(connection) {}

    ssize_t read(char* to, std::size_t size) override {
        if (allowance == 0) return -1;
        const ssize_t count = connection_.read({to, std::min(size, allowance)});
        if (count > 0) allowance -= count;
        return count;
    }
    ssize_t write(const char* from, std::size_t size) override {
        return connection_.write({from, size}) ? static_cast<ssize_t>(size) : -1;
    }
    bool is_readable() const override { return connection_.hasUnread(); }
    socket_t socket() const override { return connection_.socket(); }

    // The connection does its own waiting and timing, and nothing needs its addresses.

    bool wait_readable() const override { return true; }
    bool wait_writable() const override { return true; }
    time_t duration() const override { return 0; }
    void get_remote_ip_and_port(std::string&, int&) const override {}
    void get_local_ip_and_port(std::string&, int&) const override {}

    std::size_t allowance = 0;  ///< How many more bytes may be read.

private:
    Connection& connection_;
};

/// One connection's requests, of which it is the latest.
class Session final : httplib::Server, Call {
public:
    Session(Connection& connection, Responder& responder) : connection_(connection), responder_(responder) {
        svr_sock_ = connection.socket();  // Without one, the library takes itself for stopped and sends no stream.
        set_payload_max_length(Body::mostBytes);
        set_keep_alive_timeout(connection.timeout());
        set_keep_alive_max_count(mostRequests);

        // Only a route is given the means to read a body, so one route takes every POST.
        Post("/:any",
             [this](const httplib::Request&, httplib::Response& response, const httplib::ContentReader& reader) {
                 reader_ = &reader;
                 fill(response, responder_.answer(*this));
             });
        set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
            if (request.method == "POST") return HandlerResponse::Unhandled;
            fill(response, responder_.answer(*this));
            return HandlerResponse::Handled;
        });
        set_error_handler([this](const httplib::Request&, httplib::Response& response) {
            if (response.body.empty()) fill(response, responder_.reject(unreadable(response.status)));
            // After an error, nobody knows where the next request would start.
            isLast_ = true;
            wire_.allowance = 0;
            return HandlerResponse::Handled;
        });
    }

    void run() {
        for (std::size_t left = mostRequests; !isLast_ && connection_.awaitRequest();) {
            isLast_ = --left == 0;
            wire_.allowance = mostHeaderBytes;
            if (!process_request(wire_, {}, 0, {}, 0, isLast_, isLast_,
                                 [this](httplib::Request& head) { begin(head); }))
                return;
        }
    }

private:
    static constexpr std::size_t mostRequests = 100'000;

    void begin(httplib::Request& request) {
        request_ = &request;
        path_ = std::exchange(request.path, "/any");
        wire_.allowance = std::numeric_limits<std::size_t>::max();
        request.ranges.clear();
        request.headers.erase("Upgrade");
        request.headers.erase("Content-Type");  // Every body is JSON, whatever curl calls it.
    }

    const std::string& method() const override { return request_->method; }
    const std::string& path() const override { return path_; }

    std::optional<std::string> header(const char* name) const override {
        std::optional<std::string> joined;
        for (auto [next, end] = request_->headers.equal_range(name); next != end; ++next)
            joined = joined ? *joined + ", " + next->second : next->second;
        return joined;
    }

    Body readBody() override {
        if (request_->has_header("Content-Encoding")) throw HttpError(415, "the body must not be compressed");
        if (const auto encoding = header("Transfer-Encoding");
            encoding ? encoding != "chunked" : !header("Content-Length"))
            throw HttpError(411, "the body needs a Content-Length, or the Transfer-Encoding 'chunked'");
        Body::requireFits(request_->get_header_value_u64("Content-Length"));

        set_payload_max_length(std::numeric_limits<std::size_t>::max());  // Body refuses with a better message.
        Body body;
        const bool isWhole = (*reader_)([&](const char* bytes, std::size_t count) {
            body.append({bytes, count});
            return true;
        });
        set_payload_max_length(Body::mostBytes);
        if (!isWhole) throw unreadable(400);
        connection_.startAnswer();
        return body;
    }

    void requireWanted() const override {
        if (connection_.phase() == Phase::Cancelling) throw HttpError(503, "the server is shutting down");
        if (connection_.isClosed()) throw HttpError(clientHasGone, "the client has closed its connection");
    }

    HttpError unreadable(int status) const {
        if (connection_.hasTimedOut())
            return {408, formatted("the request did not arrive within {} s", connection_.timeout().count())};
        if (wire_.allowance == 0)
            return {431, formatted("the headers are larger than the limit of {} bytes", mostHeaderBytes)};
        return {status, status == 400 ? "the request is not valid HTTP, or a header is too long"
                                      : httplib::status_message(status)};
    }

    void fill(httplib::Response& response, Answer answer) {
        connection_.startAnswer();
        response.status = answer.status;
        for (const auto& [name, value] : answer.headers) response.set_header(name, value);
        if (!answer.stream) {
            if (!answer.body.empty()) response.set_content(std::move(answer.body), answer.type);
            return;
        }
        auto provide = [stream = std::move(answer.stream)](std::size_t, httplib::DataSink& sink) {
            // To the library, an empty piece is the last.
            stream([&](std::string_view piece) { return piece.empty() || sink.write(piece.data(), piece.size()); });
            sink.done();
            return true;
        };
        if (request_->version == "HTTP/1.0") {  // It has no chunks, and is what nginx speaks by default.
            isLast_ = true;
            response.set_content_provider(answer.type, std::move(provide));
        } else {
            response.set_chunked_content_provider(answer.type, std::move(provide));
        }
    }

    Connection& connection_;
    Responder& responder_;
    Wire wire_{connection_};
    bool isLast_ = false;

    const httplib::Request* request_ = nullptr;
    const httplib::ContentReader* reader_ = nullptr;
    std::string path_;
};

}  // namespace

void speakHttp(Connection& connection, Responder& responder) {
    Session{connection, responder}.run();
}

}  // namespace keel::server
