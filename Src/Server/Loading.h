/// Include it after every standard header.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "Server/Model.h"

import Keel.Chat;
import Keel.Compute;
import Keel.Formats;
import Keel.Models;
import Keel.Vision;

namespace keel::server {

/// For chats, completions and scores.
std::unique_ptr<Model> loadDecoder(ModelName name, std::shared_ptr<IExecutionContext> context, const ModelFiles& files,
                                   const ServiceOptions& options);
/// Of a model that loadDecoder made.
const std::vector<RankMemory>& rankMemoryOf(const Model& decoder);

struct EncoderOptions {
    TextEncoderOptions encoder;
    ImageClassifierOptions images;
    std::size_t queue = 0;  ///< How many requests may wait while one runs.
    bool warmsUp = false;
};

/// It classifies if it has labels, and otherwise embeds. With one label it also reranks.
std::unique_ptr<Model> loadEncoder(ModelName name, std::shared_ptr<IExecutionContext> context, const ModelFiles& files,
                                   const EncoderOptions& options);

/// It embeds, and classifies too if it has labels.
std::unique_ptr<Model> loadImageModel(ModelName name, std::shared_ptr<IExecutionContext> context,
                                      const ModelFiles& files, const EncoderOptions& options);

}  // namespace keel::server
