#include "Formats/Tokenizer/PostProcessor.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "Formats/Support/Utf8.h"

namespace keel::formats {
namespace {

using enum Template::Kind;

Template readTemplate(const JsonValue& items, const JsonValue& specialTokens) {
    Template result;
    for (const JsonValue& item : items.elements()) {
        const JsonValue part = item["Sequence"].orElse(item["SpecialToken"]);
        const std::string_view name = part["id"].text();
        const auto segment = static_cast<std::int32_t>(part["type_id"].integer(0, INT32_MAX, 0));
        if (item["Sequence"].exists()) {
            if (name != "A" && name != "B") part["id"].expected(R"("A" or "B")");
            result.items.push_back({name == "A" ? FirstText : SecondText, segment});
        } else {
            for (const JsonValue& id : specialTokens[name]["ids"].elements()) {
                result.items.push_back({Special, segment, readTokenId(id)});
            }
        }
    }
    return result;
}

TokenId readSpecial(const JsonValue& tokenAndId) {
    const std::vector<JsonValue> parts = tokenAndId.elements();
    if (parts.size() != 2) tokenAndId.expected("a token and its id");
    return readTokenId(parts[1]);
}

/// Longest-first truncation. The shorter text keeps up to half of the room, and the longer one the rest. Of equals, the
/// first is the shorter.
void truncate(std::span<const TokenId>& first, std::span<const TokenId>& second, std::size_t room) {
    const auto [shorter, longer] =
        first.size() <= second.size() ? std::pair{&first, &second} : std::pair{&second, &first};
    *shorter = shorter->first(std::min(shorter->size(), room / 2));
    *longer = longer->first(std::min(longer->size(), room - shorter->size()));
}

/// The spaces are counted in the token's spelling, and that many characters leave its origin.
void trimPlace(Place& place, std::string_view text, bool keepsFirstSpace) {
    auto& [begin, end] = place.origin;
    const std::uint32_t leading = keepsFirstSpace && place.leadingSpaces == 1 ? 0 : place.leadingSpaces;
    for (std::uint32_t i = 0; i < leading && begin < end; ++i) begin += firstCharacter(text.substr(begin)).length;
    std::uint32_t trimmed = end;
    for (std::uint32_t i = 0; i < place.trailingSpaces; ++i) {
        if (trimmed == 0) return;
        trimmed -= lastCharacter(text.substr(0, trimmed)).length;
    }
    end = std::max(begin, trimmed);
}

}  // namespace

std::size_t Template::find(Kind kind) const {
    return std::ranges::find(items, kind, &Item::kind) - items.begin();
}

std::size_t Template::count(Kind kind) const {
    return std::ranges::count(items, kind, &Item::kind);
}

std::vector<TokenId> Template::fill(std::span<const TokenId> first, std::span<const TokenId> second, bool withSpecial,
                                    std::optional<std::size_t> limit, std::vector<std::int32_t>* segments) const {
    const std::size_t special = withSpecial ? count(Special) : 0;
    if (limit && *limit < special) {
        throw std::invalid_argument("cannot truncate to " + std::to_string(*limit) +
                                    " tokens, since the special tokens alone are " + std::to_string(special));
    }
    if (limit) truncate(first, second, *limit - special);

    std::vector<TokenId> ids;
    ids.reserve(first.size() + second.size() + special);
    for (const Item& item : items) {
        if (item.kind != Special) {
            const std::span<const TokenId> text = item.kind == FirstText ? first : second;
            ids.insert(ids.end(), text.begin(), text.end());
        } else if (withSpecial) {
            ids.push_back(item.id);
        }
        if (segments != nullptr) segments->resize(ids.size(), item.segment);
    }
    return ids;
}

PostProcessor::PostProcessor(Template single, Template pair)
    : single_(std::move(single)), pair_(std::move(pair)), hasTemplate_(true) {}

PostProcessor PostProcessor::bert(TokenId start, TokenId separator) {
    const Template single{{{Special, 0, start}, {FirstText, 0}, {Special, 0, separator}}};
    Template pair = single;
    pair.items.insert(pair.items.end(), {{SecondText, 1}, {Special, 1, separator}});
    return {single, pair};
}

PostProcessor PostProcessor::roberta(TokenId start, TokenId separator) {
    const Template single = bert(start, separator).single();
    Template pair = single;
    pair.items.insert(pair.items.end(), {{Special, 0, separator}, {SecondText, 0}, {Special, 0, separator}});
    return {single, pair};
}

PostProcessor PostProcessor::t5(TokenId end) {
    return {{{{FirstText, 0}, {Special, 0, end}}},
            {{{FirstText, 0}, {Special, 0, end}, {SecondText, 0}, {Special, 0, end}}}};
}

PostProcessor PostProcessor::enclosing(std::optional<TokenId> start, std::optional<TokenId> end) {
    const auto append = [&](Template whole, Template::Item text) {
        if (start) whole.items.push_back({Special, text.segment, *start});
        whole.items.push_back(text);
        if (end) whole.items.push_back({Special, text.segment, *end});
        return whole;
    };
    const Template single = append({}, {FirstText, 0});
    return {single, append(single, {SecondText, 1})};
}

const Template& PostProcessor::pair() const {
    if (pair_.count(FirstText) != 1 || pair_.count(SecondText) != 1) {
        throw std::invalid_argument("the tokenizer has no template that holds each text of a pair exactly once");
    }
    return pair_;
}

void PostProcessor::trim(std::span<Place> places, std::string_view text) const {
    for (const bool keepsPrefix : trims_) {
        for (Place& place : places) {
            trimPlace(place, text, keepsPrefix && (&place == places.data() || place.origin.begin == 0));
        }
    }
}

void PostProcessor::add(const JsonValue& json) {
    if (!json.exists()) return;
    const std::string_view type = json["type"].text();
    if ((type == "ByteLevel" || type == "RobertaProcessing") && json.optional("trim_offsets").boolean(true)) {
        trimSpaces(json.optional("add_prefix_space").boolean(true));
    }
    if (type == "ByteLevel") return;
    if (type == "Sequence") {
        for (const JsonValue& step : json["processors"].elements()) add(step);
        return;
    }
    if (std::exchange(hasTemplate_, true)) json["type"].unsupported("only one template may add tokens");

    if (type == "TemplateProcessing") {
        single_ = readTemplate(json["single"], json["special_tokens"]);
        if (single_.count(FirstText) != 1 || single_.count(SecondText) != 0) {
            json["single"].unsupported("the template must hold the text exactly once");
        }
        pair_ = json["pair"].exists() ? readTemplate(json["pair"], json["special_tokens"]) : Template{};
    } else if (type == "BertProcessing" || type == "RobertaProcessing") {
        const auto frame = type == "BertProcessing" ? bert : roberta;
        const PostProcessor framed = frame(readSpecial(json["cls"]), readSpecial(json["sep"]));
        single_ = framed.single_;
        pair_ = framed.pair_;
    } else {
        json["type"].unsupported(
            "it has BertProcessing, ByteLevel, RobertaProcessing, TemplateProcessing and Sequence");
    }
}

}  // namespace keel::formats
