module;

#include <string>

export module Keel.Operations:Norm;

import Keel.Graph;

export namespace keel {

/// RMSNorm has a gain. LayerNorm has a gain, and usually a bias.
struct Norm {
    std::string name;
    NormKind kind = NormKind::Rms;
    float epsilon = 1e-5F;
    float gainOffset = 0;  ///< Added to the stored gain in fp32. Gemma's is one.
    bool bias = true;      ///< Whether a LayerNorm has one.
};

Value normalize(const Value& x, const Norm& norm);

/// The norm of x, plus the addend.
Value normalizeAndAdd(const Value& x, const Norm& norm, const Value& addend);

struct NormalizedSum {
    Value normalized;
    Value sum;
};

/// x + residual and its norm, in one pass.
NormalizedSum addAndNormalize(const Value& x, const Value& residual, const Norm& norm);

}  // namespace keel
