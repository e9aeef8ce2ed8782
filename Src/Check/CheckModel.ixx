module;

#include <vector>

export module Keel.Check;

import Keel.Models;

export namespace keel {

struct CheckOptions {
    /// A Generator takes ids, and so loads a folder that has no tokenizer. Whatever takes text does not.
    bool takesText = true;
};

/// Throws what loading the model would throw because of its files. It needs no GPU, allocates nothing for the model,
/// and reads only the headers of its weights.
///
/// A folder with no weights in any form stands for a model that is yet to be downloaded, and needs only config.json.
void checkModel(const ModelFiles& files, CheckOptions options = {},
                const std::vector<ModelFamily>& families = builtInFamilies());

}  // namespace keel
