#include <array>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "Common/Format.h"
#include "Pipeline/Operators/BuiltIn.h"
#include "Pipeline/Operators/Decoder/ImageDecoder.h"
#include "Pipeline/Operators/RandomCrop.h"
#include "Pipeline/Operators/Rearrange/CropArguments.h"
#include "Pipeline/Operators/Rearrange/SliceArguments.h"

namespace keel::pipeline {
namespace {

kernels::Region checkedRegion(Interval rows, Interval columns, int height, int width) {
    if (rows.extent == 0 || columns.extent == 0 || !rows.liesWithin(height) || !columns.liesWithin(width)) {
        throw std::invalid_argument(
            formatted("expected a region with pixels in an image of {} rows and {} columns, found rows {} to {} and "
                      "columns {} to {}",
                      height, width, rows.start, rows.end(), columns.start, columns.end()));
    }
    return {static_cast<int>(rows.start), static_cast<int>(columns.start), static_cast<int>(rows.extent),
            static_cast<int>(columns.extent)};
}

RegionChooser wholeImages(const OperatorSetup& /*setup*/) {
    return nullptr;
}

RegionChooser crops(const OperatorSetup& setup) {
    return [crop = CropArguments{setup}](const Workspace& workspace, std::size_t sample, int height, int width) {
        const auto [depth, rows, columns] = crop.intervalsOf({0, height, width}, workspace, sample);
        return checkedRegion(rows, columns, height, width);
    };
}

RegionChooser randomCrops(const OperatorSetup& setup) {
    return [crop = RandomCrop{setup}](const Workspace& workspace, std::size_t sample, int height, int width) {
        return crop.draw({workspace, sample}, height, width);
    };
}

RegionChooser slices(const OperatorSetup& setup) {
    return [slice = SliceArguments{setup}](const Workspace& workspace, std::size_t sample, int height, int width) {
        const std::vector<Interval> intervals = slice.intervalsOf({height, width}, "HW", workspace, sample);
        return checkedRegion(intervals[0], intervals[1], height, width);
    };
}

std::unique_ptr<BatchOperator> makePlainDecoder(const OperatorSetup& setup, RegionChooser chooser) {
    if (setup.backend() == Backend::Cpu) return std::make_unique<ImageDecoder>(setup, std::move(chooser));
#if KEEL_HAS_CUDA
    return makeMixedDecoder(setup, std::move(chooser));
#else
    OperatorSetup::refuse("device", "cannot be 'mixed', because Keel was built without CUDA");
#endif
}

std::unique_ptr<BatchOperator> makeDecoder(const OperatorSetup& setup, RegionChooser chooser, bool isExperimental) {
    const bool turnsUpright = setup.flag("adjust_orientation", isExperimental);
    const DType type = setup.type("dtype").value_or(DType::U8);
    if (turnsUpright && chooser) chooser = inStoredImage(std::move(chooser));
    std::unique_ptr<BatchOperator> decoder = makePlainDecoder(setup, std::move(chooser));
    if (!turnsUpright && type == DType::U8) return decoder;
    return makeFinished(std::move(decoder), turnsUpright, type);
}

std::vector<Parameter> parametersWith(std::vector<Parameter> own) {
    using enum Parameter::Kind;
    own.insert(own.end(), {{"output_type", Integer},
                           {"dtype", Integer},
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
                           {"use_chunk_allocator", Flag}});
    return own;
}

}  // namespace

std::vector<OperatorType> decoderOperators() {
    struct Kind {
        const char* name;
        RegionChooser (*chooser)(const OperatorSetup&);
        std::vector<Parameter> parameters;
        OperatorType::Count inputs;
    };
    const std::array kinds{Kind{"Image", wholeImages}, Kind{"ImageCrop", crops, CropArguments::parameters()},
                           Kind{"ImageRandomCrop", randomCrops, RandomCrop::parameters()},
                           Kind{"ImageSlice", slices, SliceArguments::parameters(), {1, 3}}};

    // DALI's experimental decoders differ from the others in turning images upright by default.
    std::vector<OperatorType> types;
    for (const bool isExperimental : {false, true}) {
        types.push_back(peekImageShapeType(isExperimental));
        for (const Kind& kind : kinds) {
            const auto make = [chooser = kind.chooser, isExperimental](const OperatorSetup& setup) {
                return makeDecoder(setup, chooser(setup), isExperimental);
            };
            types.push_back({.name = formatted("{}decoders__{}", isExperimental ? "experimental__" : "", kind.name),
                             .make = make,
                             .parameters = parametersWith(kind.parameters),
                             .inputs = kind.inputs,
                             .backends = {Backend::Cpu, Backend::Mixed}});
        }
    }
    return types;
}

}  // namespace keel::pipeline
