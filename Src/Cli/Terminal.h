#pragma once

#include <csignal>
#include <memory>
#include <optional>
#include <string>

namespace keel::cli {

/// While one lives, Ctrl-C or another signal is noted instead of ending the program.
class Interruption {
public:
    explicit Interruption(int signal = SIGINT);
    Interruption(const Interruption&) = delete;
    Interruption& operator=(const Interruption&) = delete;
    ~Interruption();

    static bool hasHappened() noexcept;
    static bool isIgnored(int signal) noexcept;

private:
    int signal_;
    struct sigaction outer_{};
};

bool isInputTerminal();

/// Reads messages from the terminal, with line editing and a history.
class MessageEditor {
public:
    MessageEditor();
    MessageEditor(const MessageEditor&) = delete;
    MessageEditor& operator=(const MessageEditor&) = delete;
    ~MessageEditor();

    /// Lines that are pasted together, or that end in a backslash, make one message. Ctrl-C empties it, and Ctrl-D
    /// gives nothing.
    std::optional<std::string> read();

private:
    struct State;
    std::unique_ptr<State> state_;
};

}  // namespace keel::cli
