#include "Cli/Terminal.h"

#include <histedit.h>
#include <poll.h>
#include <unistd.h>

#include <clocale>
#include <cstdio>
#include <cstdlib>
#include <new>

#include "Cli/Output.h"

namespace keel::cli {
namespace {

volatile std::sig_atomic_t isInterrupted = 0;

const char* firstPrompt(EditLine* /*editor*/) {
    return "> ";
}

const char* laterPrompt(EditLine* /*editor*/) {
    return "  ";
}

/// Nobody types this fast.
bool isPasting() {
    constexpr int milliseconds = 15;
    pollfd input{STDIN_FILENO, POLLIN, 0};
    return poll(&input, 1, milliseconds) > 0 && input.revents == POLLIN;
}

}  // namespace

Interruption::Interruption(int signal) : signal_(signal) {
    isInterrupted = 0;
    struct sigaction action{};
    action.sa_handler = [](int) { isInterrupted = 1; };
    sigaction(signal_, &action, &outer_);
}

Interruption::~Interruption() {
    sigaction(signal_, &outer_, nullptr);
}

bool Interruption::hasHappened() noexcept {
    return isInterrupted != 0;
}

bool Interruption::isIgnored(int signal) noexcept {
    struct sigaction action{};
    return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

bool isInputTerminal() {
    return isatty(STDIN_FILENO) != 0;
}

struct MessageEditor::State {
    std::unique_ptr<History, decltype(&history_end)> history{history_init(), history_end};
    // It draws on standard error, so that standard output has only answers.
    std::unique_ptr<EditLine, decltype(&el_end)> editor{el_init("keel", stdin, stderr, stderr), el_end};
    HistEvent event{};
};

MessageEditor::MessageEditor() {
    std::setlocale(LC_CTYPE, "C.UTF-8");
    // A copy of ncurses that travels with the program would look only where it was built.
    setenv("TERMINFO_DIRS", "/etc/terminfo:/lib/terminfo:/usr/share/terminfo", 0);
    state_ = std::make_unique<State>();
    if (!state_->history || !state_->editor) throw std::bad_alloc{};
    constexpr int remembered = 1000;
    history(state_->history.get(), &state_->event, H_SETSIZE, remembered);
    EditLine* const editor = state_->editor.get();
    el_set(editor, EL_EDITOR, "emacs");
    el_set(editor, EL_HIST, history, state_->history.get());
    el_set(editor, EL_BIND, "^I", "ed-insert", nullptr);
    el_set(editor, EL_BIND, "^W", "ed-delete-prev-word", nullptr);
    el_set(editor, EL_SIGNAL, 1);
}

MessageEditor::~MessageEditor() = default;

std::optional<std::string> MessageEditor::read() {
    const Interruption interruption;
    std::string message;
    for (bool goesOn = true; goesOn;) {
        el_set(state_->editor.get(), EL_PROMPT, message.empty() ? firstPrompt : laterPrompt);
        int bytes = 0;
        const char* const line = el_gets(state_->editor.get(), &bytes);
        if (line == nullptr) {
            printMessage("");
            return Interruption::hasHappened() ? std::optional{std::string{}} : std::nullopt;
        }
        message += line;
        const bool isContinued = message.ends_with("\\\n");
        const bool isPasted = isPasting();
        if (isContinued && !isPasted) message.erase(message.size() - 2, 1);
        goesOn = isContinued || isPasted;
    }
    if (message.ends_with('\n')) message.pop_back();
    if (!message.empty()) history(state_->history.get(), &state_->event, H_ENTER, message.c_str());
    return message;
}

}  // namespace keel::cli
