#include <memory>
#include <stdexcept>

#include "Pipeline/Operators/BuiltIn.h"
#include "Pipeline/Operators/Decoder/ImageDecoder.h"

namespace keel::pipeline {
namespace {

std::unique_ptr<BatchOperator> makePlainDecoder(const OperatorSetup& setup) {
    if (setup.backend() == Backend::Cpu) return makeOperator<ImageDecoder>(setup);
#if KEEL_HAS_CUDA
    return makeMixedDecoder(setup);
#else
    OperatorSetup::refuse("device", "cannot be 'mixed', because Keel was built without CUDA");
#endif
}

std::unique_ptr<BatchOperator> makeDecoder(const OperatorSetup& setup) {
    return setup.flag("adjust_orientation", false) ? makeUpright(makePlainDecoder(setup)) : makePlainDecoder(setup);
}

}  // namespace

std::vector<OperatorType> decoderOperators() {
    using enum Parameter::Kind;
    return {{.name = "decoders__Image",
             .make = makeDecoder,
             .parameters = {{"output_type", Integer},
                            {"adjust_orientation", Flag},
                            {"as_pillow", Flag},
                            {"use_fast_idct", Flag},
                            // Chroma is always upsampled smoothly, as DALI's is on the CPU.
                            {"jpeg_fancy_upsampling", Flag},
                            // Hints.
                            {"affine", Flag},
                            {"cache_batch_copy", Flag},
                            {"cache_debug", Flag},
                            {"cache_size", Integer},
                            {"cache_threshold", Integer},
                            {"cache_type", Text},
                            {"device_memory_padding", Integer},
                            {"device_memory_padding_jpeg2k", Integer},
                            {"host_memory_padding", Integer},
                            {"host_memory_padding_jpeg2k", Integer},
                            {"hw_decoder_load", Real},
                            {"hybrid_huffman_threshold", Integer},
                            {"memory_stats", Flag},
                            {"preallocate_height_hint", Integer},
                            {"preallocate_width_hint", Integer},
                            {"split_stages", Flag},
                            {"use_chunk_allocator", Flag}},
             .backends = {Backend::Cpu, Backend::Mixed}}};
}

}  // namespace keel::pipeline
