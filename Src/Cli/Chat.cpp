#include <algorithm>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "Common/Format.h"

#include "Cli/Commands.h"
#include "Cli/Terminal.h"

#include "Cli/Queries.h"

namespace keel::cli {
namespace {

class Talk {
public:
    Talk(const Arguments& arguments, Service& service, Query query, Conversation opening)
        : isJson_(arguments.json), service_(service), query_(std::move(query)), opening_(std::move(opening)) {}

    void restart() { whole_ = remembered_ = opening_; }

    /// As --messages takes it.
    Json transcript() const {
        Json result{{"messages", Json::array()}};
        for (const std::string& message : whole_.messages()) result["messages"].push_back(Json::parse(message));
        for (const std::string& tool : whole_.tools()) result["tools"].push_back(Json::parse(tool));
        return result;
    }

    /// If this throws, the conversation is as it was.
    void answer(const std::string& text, const std::function<bool()>& isInterrupted) {
        Conversation next = remembered_;
        next.add({"user", text});
        const int forgotten = makeRoom(next);
        query_.prompt = next;
        ReplyStream stream = service_.submit(query_);
        if (forgotten > 0) {
            printMessage(formatted("(the context is full, so the model has forgotten the oldest {})",
                                   forgotten == 1 ? "turn" : formatted("{} turns", forgotten)));
        }
        const Reply reply = receive(std::move(stream), !isJson_, isInterrupted);
        if (isJson_ && isInputTerminal()) printAside(reply.text + "\n");
        if (reply.stopReason == StopReason::ContextFull) printMessage("(the answer filled the context; see --context)");
        if (reply.stopReason == StopReason::MaxTokens) printMessage("(the answer reached --max-tokens)");
        next.add(reply.toMessage());
        remembered_ = std::move(next);
        whole_.add({"user", text});
        whole_.add(reply.toMessage());
    }

private:
    /// Returns how many turns it has dropped. Each time, the whole prompt must be computed again, so it then drops
    /// enough for several more.
    int makeRoom(Conversation& conversation) const {
        const std::int64_t context = service_.contextTokens();
        const std::int64_t most = context - std::min(query_.maxTokens.value_or(context), context / 4);
        const auto tokens = [&] { return std::ssize(service_.prompts().encode(conversation)); };
        int dropped = 0;
        if (tokens() <= most) return dropped;
        while (tokens() > most * 3 / 4 && conversation.dropOldestTurn()) ++dropped;
        return dropped;
    }

    bool isJson_;
    Service& service_;
    Query query_;
    Conversation opening_;
    Conversation whole_ = opening_;
    Conversation remembered_ = opening_;  ///< The part that the context has room for.
};

void talkInTerminal(Talk& talk) {
    printMessage("Ctrl-C stops an answer, /new starts again, and Ctrl-D or /exit ends. \\ continues a line.");
    MessageEditor editor;
    for (auto message = editor.read(); message && message != "/exit"; message = editor.read()) {
        try {
            if (message == "/new") {
                talk.restart();
            } else if (!message->empty()) {
                const Interruption interruption;
                talk.answer(*message, Interruption::hasHappened);
                printMessage("");
            }
        } catch (const std::invalid_argument& error) {
            printMessage(formatted("keel: {}", error.what()));
        }
    }
}

void answerEachLine(Talk& talk) {
    LineReader input{pathOf("-")};
    for (auto lines = input.read(1); !lines.empty(); lines = input.read(1)) {
        for (const std::string& line : lines) {
            if (!line.empty()) talk.answer(line, {});
        }
    }
}

}  // namespace

void chat(const Arguments& arguments) {
    const ModelFiles files = filesOf(arguments);
    const ModelConfig config = readDecoder(files);
    const PromptEncoder prompts{files, chatTemplateOf(arguments)};
    prompts.chatTemplate();  // So that it is missed before the weights are loaded.
    const Query query = queryOf(arguments);
    const Conversation opening = conversationOf(arguments);
    const GenerationConfig defaults = generationConfigOf(arguments, files, query);

    const ChosenDevice device{arguments};
    Service service{loadGenerator(arguments, *device.context, files, config), prompts, defaults};
    Talk talk{arguments, service, query, opening};
    if (isInputTerminal())
        printMessage(formatted("{} on {}", formatBytes(service.footprint().total()), device.describe()));
    try {
        isInputTerminal() ? talkInTerminal(talk) : answerEachLine(talk);
    } catch (const std::exception& error) {
        Json result = talk.transcript();
        result["error"] = error.what();
        if (arguments.json) printJson(result);
        throw;
    }
    if (arguments.json) printJson(talk.transcript());
}

}  // namespace keel::cli
