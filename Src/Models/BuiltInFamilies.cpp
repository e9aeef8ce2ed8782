module;

#include <functional>
#include <string>
#include <vector>

module Keel.Models;

// Each of these is defined by its file in Families/.
#define KEEL_FAMILIES(FAMILY)   \
    FAMILY(llamaFamily)         \
    FAMILY(gpt2Family)          \
    FAMILY(mistralFamily)       \
    FAMILY(mistral3Family)      \
    FAMILY(qwen2Family)         \
    FAMILY(qwen3Family)         \
    FAMILY(qwen3MoeFamily)      \
    FAMILY(qwen35Family)        \
    FAMILY(qwen35MoeFamily)     \
    FAMILY(gemma2Family)        \
    FAMILY(gemma3Family)        \
    FAMILY(gemma4Family)        \
    FAMILY(gemma4UnifiedFamily) \
    FAMILY(gptOssFamily)        \
    FAMILY(phi3Family)          \
    FAMILY(smolLm3Family)       \
    FAMILY(bertFamily)          \
    FAMILY(robertaFamily)       \
    FAMILY(distilBertFamily)    \
    FAMILY(mpNetFamily)         \
    FAMILY(modernBertFamily)    \
    FAMILY(vitFamily)           \
    FAMILY(dinov2Family)        \
    FAMILY(resNetFamily)

#define KEEL_DECLARE(family) ModelFamily family();
#define KEEL_CALL(family) (family)(),

namespace keel {

KEEL_FAMILIES(KEEL_DECLARE)

const std::vector<ModelFamily>& builtInFamilies() {
    static const std::vector<ModelFamily> families{KEEL_FAMILIES(KEEL_CALL)};
    return families;
}

}  // namespace keel
