#include "Cli/Examples.h"

#include <array>

#include "Common/Format.h"

namespace keel::cli {
namespace {

struct Example {
    std::string_view command;
    std::string_view model;
    std::string_view options;
    bool isMain = false;
};

constexpr std::string_view chatModel = " HuggingFaceTB/SmolLM2-135M-Instruct";
constexpr std::string_view anyModel = " MODEL";

constexpr std::array examples{
    Example{"devices", "", " --json"},
    Example{"footprint", chatModel, " --target h100", true},
    Example{"footprint", anyModel, " --weights int4 --budget 12GiB"},
    Example{"footprint", anyModel, " --target h100 --ranks fewest"},
    Example{"footprint", anyModel, " --train --lora 16 --weights int4 --target 24GiB --budget 24GiB"},
    Example{"generate", chatModel, " --prompt 'What is the capital of France?'", true},
    Example{"generate", anyModel, " --raw --prompt 'Once upon a time' --temperature 0.8"},
    Example{"generate", anyModel, " --messages chat.json --schema answer.json"},
    Example{"generate", anyModel, " --prompt 'Is the sea salty?' --regex 'Yes|No'"},
    Example{"chat", chatModel, "", true},
    Example{"chat", anyModel, " --system 'Answer in one sentence.' --json > chat.json"},
    Example{"serve", chatModel, "", true},
    Example{"serve", anyModel, " sentence-transformers/all-MiniLM-L6-v2 --port 8080"},
    Example{"serve", anyModel, " --device cuda:0,cuda:1"},
    Example{"score", " openai-community/gpt2", " --file essay.txt"},
    Example{"score", " openai-community/gpt2", " --file book.txt --stride 256 --json"},
    Example{"embed", " sentence-transformers/all-MiniLM-L6-v2", " --file lines.txt --json"},
    Example{"embed", " facebook/dinov2-small", " photos/ --json"},
    Example{"classify", " google/vit-base-patch16-224", " photos/ --top 1"},
    Example{"classify", " dslim/bert-base-NER", " --file lines.txt --aggregation first"},
    Example{"rerank", " cross-encoder/ms-marco-MiniLM-L6-v2", " --query 'Which GPUs work?' --file notes.txt"},
    Example{"tokenize", anyModel, " --file essay.txt"},
    Example{"tokenize", anyModel, " --file essay.txt --offsets"},
    Example{"tokenize", anyModel, " --messages chat.json --json"},
    Example{"quantize", chatModel, " --weights int4 --output small"},
    Example{"train", chatModel, " --file chats.jsonl --lora 16 --output tuned", true},
    Example{"train", " openai-community/gpt2", " --file book.txt --steps 500 --output tuned --resume"},
    Example{"train", " google-bert/bert-base-uncased", " --file reviews.jsonl --validate held.jsonl --output tuned"},
};

}  // namespace

std::string examplesOf(std::string_view command) {
    std::string text = "EXAMPLES:";
    for (const Example& example : examples) {
        if (command.empty() ? !example.isMain : example.command != command) continue;
        text += formatted("\n  keel {}{}{}", example.command, example.model, example.options);
    }
    return text;
}

}  // namespace keel::cli
