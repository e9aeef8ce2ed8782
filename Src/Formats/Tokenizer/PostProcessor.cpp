#include "Formats/Tokenizer/PostProcessor.h"

#include <string_view>

namespace keel::formats {

void PostProcessor::add(const Json& json) {
    if (!json.exists()) return;
    const std::string_view type = json["type"].text();
    if (type == "Sequence") {
        for (const Json& step : json["processors"].elements()) add(step);
    } else if (type == "TemplateProcessing") {
        addTemplate(json);
    } else if (type != "ByteLevel") {  // That one only adjusts offsets, which Keel does not report.
        json["type"].refuse("it has ByteLevel, TemplateProcessing and Sequence");
    }
}

void PostProcessor::addTemplate(const Json& json) {
    if (!before.empty() || !after.empty()) json["type"].refuse("only one template may add tokens");
    int texts = 0;
    for (const Json& item : json["single"].elements()) {
        if (item["Sequence"].exists()) {
            if (item["Sequence"]["id"].text() != "A") item["Sequence"]["id"].expected("\"A\"");
            ++texts;
            continue;
        }
        for (const Json& id : json["special_tokens"][item["SpecialToken"]["id"].text()]["ids"].elements()) {
            (texts == 0 ? before : after).push_back(readTokenId(id));
        }
    }
    if (texts != 1) json["single"].refuse("the template must hold the text exactly once");
}

}  // namespace keel::formats
