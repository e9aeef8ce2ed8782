// Tokenizers, and language models with their replies.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "Common/CharacterCounter.h"
#include "Python/MaskRelay.h"

#include "Python/Bindings.h"

namespace keel::python {
namespace {

using Ids = std::vector<std::int32_t>;
using Model = Loaded<Service>;

/// Closes a relay when it goes. Python holds one end and the queries another, so neither waits for the other in vain.
struct RelayEnd {
    explicit RelayEnd(std::shared_ptr<MaskRelay> of) : relay(std::move(of)) {}
    RelayEnd(const RelayEnd&) = delete;
    ~RelayEnd() { relay->close(); }

    std::shared_ptr<MaskRelay> relay;
};

nb::dict fieldsOf(const ReplyPart& part) {
    nb::list calls;
    for (const ToolCall& call : part.toolCalls) calls.append(nb::make_tuple(call.id, call.name, call.arguments));
    nb::list logProbs;
    for (const auto& [chosen, likeliest] : part.logProbs) {
        nb::dict top;
        for (const TokenLogProb& other : likeliest) top[nb::int_(other.id)] = other.logProb;
        logProbs.append(nb::make_tuple(chosen.id, chosen.logProb, top));
    }
    nb::dict fields;
    fields["text"] = part.text;
    fields["reasoning"] = part.reasoning;
    fields["tool_calls"] = calls;
    fields["ids"] = part.ids;
    fields["logprobs"] = logProbs;
    return fields;
}

nb::dict fieldsOf(const Reply& reply) {
    nb::dict fields = fieldsOf(static_cast<const ReplyPart&>(reply));
    fields["stop_reason"] = toString(reply.stopReason);
    fields["prompt_ids"] = reply.promptIds;
    fields["cached_tokens"] = reply.cachedTokens;
    fields["seed"] = reply.seed;
    fields["drafted_tokens"] = reply.draftedTokens;
    fields["accepted_tokens"] = reply.acceptedTokens;
    fields["seconds_to_first_token"] = reply.secondsToFirstToken;
    fields["seconds_to_last_token"] = reply.secondsToLastToken;
    return fields;
}

std::optional<ReplyPart> nextPart(ReplyStream& stream) {
    while (true) {
        checkInterrupts();
        if (std::optional<ReplyPart> part = stream.next(pollInterval); !part || !part->empty()) return part;
    }
}

/// Each request is the body of one of OpenAI's. If one is refused, the others are cancelled.
nb::list submit(const Held<Model>& model, const std::vector<std::string>& requests, const Held<RelayEnd>* masks) {
    std::vector<std::shared_ptr<ReplyStream>> streams = withoutGil([&] {
        TokenMask mask;
        if (masks != nullptr) {
            mask = [end = std::make_shared<RelayEnd>((*masks)->relay)](auto generated, auto allowed) {
                end->relay->ask(generated, allowed);
            };
        }
        std::vector<std::shared_ptr<ReplyStream>> submitted;
        for (const std::string& request : requests) {
            checkInterrupts();
            Query query = Query::fromJson(request);
            query.mask = mask;
            submitted.push_back(std::make_shared<ReplyStream>(model->runner.submit(query)));
        }
        return submitted;
    });
    nb::list all;
    for (std::shared_ptr<ReplyStream>& stream : streams) all.append(Held<ReplyStream>{std::move(stream)});
    return all;
}

std::vector<float> score(const Held<Model>& model, const Ids& ids, std::optional<std::int64_t> stride) {
    return withoutGil([&] { return model->runner.score(ids, stride, checkInterrupts); });
}

/// Tuples of an id, a start, an end and a word. Python counts characters where Keel counts bytes.
nb::list encodeWithOffsets(const Tokenizer& tokenizer, nb::handle given, bool addSpecialTokens,
                           bool matchSpecialTokens) {
    const std::string text = textOf(given);
    const std::vector<PlacedToken> tokens =
        withoutGil([&] { return tokenizer.encodeWithOffsets(text, {addSpecialTokens, matchSpecialTokens}); });
    CharacterCounter characters{text};
    nb::list rows;
    for (const auto& [id, range, word] : tokens) {
        rows.append(nb::make_tuple(id, characters.before(range.begin), characters.before(range.end), word));
    }
    return rows;
}

void bindTokenizer(nb::module_& module) {
    const auto load = [](Tokenizer* self, const std::filesystem::path& name) {
        std::error_code ignored;
        const bool isFile = std::filesystem::is_regular_file(name, ignored);
        const std::filesystem::path path = isFile ? name : folderOf(name);
        // A folder that has only an adapter stands for its base model too.
        withoutGil([&] { new (self) Tokenizer{isFile ? path : ModelFiles{path}.tokenizer()}; });
    };
    const auto encode = [](const Tokenizer& self, nb::handle given, bool addSpecialTokens, bool matchSpecialTokens) {
        const std::string text = textOf(given);
        return withoutGil([&] { return self.encode(text, {addSpecialTokens, matchSpecialTokens}); });
    };
    const auto decode = [](const Tokenizer& self, const Ids& ids, bool skipSpecialTokens) {
        return withoutGil([&] { return self.decode(ids, {skipSpecialTokens}); });
    };
    const auto bytesOf = [](const Tokenizer& self, std::int32_t id) {
        const std::string bytes = self.bytesOf(id);
        return nb::bytes{bytes.data(), bytes.size()};
    };
    nb::class_<Tokenizer>(module, "Tokenizer")
        .def("__init__", load, "model"_a)
        .def("encode", encode, "text"_a.none(), "add_special_tokens"_a, "match_special_tokens"_a)
        .def("encode_with_offsets", encodeWithOffsets, "text"_a.none(), "add_special_tokens"_a,
             "match_special_tokens"_a)
        .def("decode", decode, "ids"_a, "skip_special_tokens"_a)
        .def("find", &Tokenizer::find, "token"_a)
        .def("bytes_of", bytesOf, "id"_a)
        .def_prop_ro("size", &Tokenizer::size);
}

void bindStream(nb::module_& module) {
    using Self = const Held<ReplyStream>&;
    const auto next = [](Self self) {
        const std::optional<ReplyPart> part = withoutGil([&] { return nextPart(*self); });
        return part ? std::optional{fieldsOf(*part)} : std::nullopt;
    };
    const auto wait = [](Self self) {
        return fieldsOf(withoutGil([&] {
            while (nextPart(*self)) continue;
            return self->wait();
        }));
    };
    nb::class_<Held<ReplyStream>>(module, "ReplyStream")
        .def("next", next)
        .def("wait", wait)
        .def("cancel", [](Self self) { withoutGil([&] { self->cancel(); }); });
}

void bindRelay(nb::module_& module) {
    using Self = const Held<RelayEnd>&;
    const auto answer = [](Self self, const nb::bytes& allowed) {
        self->relay->answer({static_cast<const std::byte*>(allowed.data()), allowed.size()});
    };
    nb::class_<Held<RelayEnd>>(module, "MaskRelay")
        .def("take", [](Self self) { return withoutGil([&] { return self->relay->take(); }); })
        .def("answer", answer, "allowed"_a)
        .def("close", [](Self self) { self->relay->close(); });
}

}  // namespace

void bindText(nb::module_& module) {
    bindTokenizer(module);
    bindStream(module);
    bindRelay(module);

    using Self = const Held<Model>&;
    const auto makeRelay = [](Self) {
        return Held<RelayEnd>{std::make_shared<RelayEnd>(std::make_shared<MaskRelay>())};
    };
    const auto rankMemory = [](Self self) {
        nb::list ranks;
        for (const auto& [device, planned, allocated, nccl] : self->runner.rankMemory())
            ranks.append(nb::make_tuple(toString(device), planned, allocated, nccl));
        return ranks;
    };
    bindModel<Model>(module, "Service", serviceOptionsOf)
        .def("submit", submit, "requests"_a, "masks"_a.none())
        .def("score", score, "ids"_a, "stride"_a.none())
        // Destroying a service waits for its thread, so an open relay keeps it alive.
        .def("make_relay", makeRelay, nb::keep_alive<0, 1>())
        .def_prop_ro(
            "tokenizer", [](Self self) -> Tokenizer { return self->runner.tokenizer(); }, nb::rv_policy::move)
        .def_prop_ro("rank_memory", rankMemory)
        .def_prop_ro("context", [](Self self) { return self->runner.contextTokens(); })
        .def_prop_ro("vocabulary", [](Self self) { return self->runner.config().vocabulary; })
        .def_prop_ro("has_chat_template", [](Self self) { return self->runner.hasChatTemplate(); });
}

}  // namespace keel::python
