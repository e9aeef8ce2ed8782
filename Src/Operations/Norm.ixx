module;

#include <string>

export module Keel.Operations:Norm;

import Keel.Graph;

export namespace keel {

/// RMSNorm has a gain. LayerNorm has a gain and a bias.
struct Norm {
    std::string name;
    NormKind kind = NormKind::Rms;
    float epsilon = 1e-5F;
    float gainOffset = 0;  ///< Added to the stored gain in fp32. Gemma's is one.
};

Value normalise(const Value& x, const Norm& norm);

/// The norm of x, plus the addend.
Value normaliseAndAdd(const Value& x, const Norm& norm, const Value& addend);

struct NormalisedSum {
    Value normalised;
    Value sum;
};

/// x + residual and its norm, in one pass.
NormalisedSum addAndNormalise(const Value& x, const Value& residual, const Norm& norm);

}  // namespace keel
