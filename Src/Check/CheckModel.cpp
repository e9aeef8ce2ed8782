// The real loaders run, on a device that has no memory to spare. They check all that they can before they allocate, so
// what is accepted here cannot drift from what loads.
module;

#include <memory>
#include <vector>

#include "Formats/AdapterFolder.h"
#include "Formats/Support/Advice.h"

module Keel.Check;

import Keel.Compute;
import Keel.Devices;
import Keel.Formats;
import Keel.Models;
import Keel.Vision;

namespace keel {
namespace {

void checkTokenizer(const ModelFiles& files) {
    const Tokenizer loaded{files.tokenizer()};
}

/// Sizes change no stored tensor, so the smallest are planned.
void load(IExecutionContext& context, const ModelFiles& files, const ModelConfig& model,
          const std::vector<ModelFamily>& families) {
    if (model.generatesByDefault()) {
        const Generator loaded{context, model, SafeTensors{files.base()}, {.context = 1}};
    } else if (model.spec().imageEncoder) {
        const ImageClassifier loaded{context, files, {.model = {.batch = 1}, .threads = 1}, families};
    } else {
        const TextEncoder loaded{context, files, {.context = 1, .chunk = 1}, families};
    }
}

}  // namespace

void checkModel(const ModelFiles& files, CheckOptions options, const std::vector<ModelFamily>& families) {
    const ModelConfig model = ModelConfig::read(files, families);
    if (!formats::hasWeights(files.base())) {
        if (options.takesText && formats::hasTokenizer(files.tokenizer())) checkTokenizer(files);
        return;
    }
    if (options.takesText && model.isDecoder()) checkTokenizer(files);

    const auto context = makeContext(DeviceId::cpu(), 1);
    const auto cap = std::make_shared<detail::MemoryCap>(context->getMemoryUse().deviceBytes);
    detail::internalsOf(*context).capMemory({.device = cap});
    try {
        load(*context, files, model, families);
    } catch (const OutOfMemory&) {
        return;
    }
}

}  // namespace keel
