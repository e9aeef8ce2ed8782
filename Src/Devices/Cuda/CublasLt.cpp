#include "Devices/Cuda/CublasLt.h"

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "Devices/Cuda/CublasLtFaults.h"
#include "Devices/Cuda/LibraryError.h"
#include "Devices/Cuda/ToolkitLibrary.h"

namespace keel {
namespace {

const ToolkitLibrary& library() {
    static const ToolkitLibrary loaded{"cuBLASLt", "libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR),
                                       KEEL_CUBLAS_FOLDER};
    return loaded;
}

#define KEEL_CUBLASLT(function) KEEL_FROM(library, function)

struct Destroy {
    cublasStatus_t operator()(cublasLtHandle_t handle) const { return KEEL_CUBLASLT(cublasLtDestroy)(handle); }
    cublasStatus_t operator()(cublasLtMatmulDesc_t description) const {
        return KEEL_CUBLASLT(cublasLtMatmulDescDestroy)(description);
    }
    cublasStatus_t operator()(cublasLtMatrixLayout_t layout) const {
        return KEEL_CUBLASLT(cublasLtMatrixLayoutDestroy)(layout);
    }
    cublasStatus_t operator()(cublasLtMatmulPreference_t preference) const {
        return KEEL_CUBLASLT(cublasLtMatmulPreferenceDestroy)(preference);
    }
};

using Description = Owned<cublasLtMatmulDesc_t, Destroy{}>;
using Layout = Owned<cublasLtMatrixLayout_t, Destroy{}>;
using Preference = Owned<cublasLtMatmulPreference_t, Destroy{}>;

void check(cublasStatus_t status, std::string_view action) {
    if (status == CUBLAS_STATUS_ALLOC_FAILED)
        throwOutOfMemory("cuBLASLt ran out of memory while " + std::string{action});
    if (status != CUBLAS_STATUS_SUCCESS)
        throwLibraryError("cuBLASLt", action, KEEL_CUBLASLT(cublasLtGetStatusString)(status));
}

template <class T>
void set(const Description& description, cublasLtMatmulDescAttributes_t attribute, T value) {
    check(KEEL_CUBLASLT(cublasLtMatmulDescSetAttribute)(description.get(), attribute, static_cast<const void*>(&value),
                                                        sizeof value),
          "describing a product");
}

template <class T>
void set(const Preference& preference, cublasLtMatmulPreferenceAttributes_t attribute, T value) {
    check(KEEL_CUBLASLT(cublasLtMatmulPreferenceSetAttribute)(preference.get(), attribute, &value, sizeof value),
          "describing a product");
}

template <class T>
void set(const Layout& layout, cublasLtMatrixLayoutAttribute_t attribute, T value) {
    check(KEEL_CUBLASLT(cublasLtMatrixLayoutSetAttribute)(layout.get(), attribute, &value, sizeof value),
          "describing a matrix");
}

/// Zero for a null pointer.
std::uint32_t alignmentOf(const void* pointer) {
    const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(pointer) | 256U;
    return pointer == nullptr ? 0 : static_cast<std::uint32_t>(bits & (~bits + 1));
}

std::optional<cublasLtEpilogue_t> epilogueOf(const Matmul& product) {
    const bool bias = product.bias != nullptr;
    if (bias && alignmentOf(product.bias) < 16) return std::nullopt;  // Accepted, but known to fault.
    switch (product.activation) {
        case Activation::None: return bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
        case Activation::Relu: return bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
        // cuBLASLt's GELU is the tanh form, on an approximate tanh that only 16-bit rounding hides.
        case Activation::GeluTanh:
            if (product.outputType == DType::F32) return std::nullopt;
            return bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
        default: return std::nullopt;
    }
}

/// All that a plan depends on. A kernel chosen for aligned operands faults on others.
auto keyOf(const Matmul& p) {
    return std::tuple{p.type,
                      p.outputType,
                      std::array{p.rows, p.inputs, p.outputs, p.batches, p.xStride, p.weightStride},
                      std::array{p.xPitch, p.weightPitch, p.yPitch},
                      p.isXTransposed,
                      p.isWeightTransposed,
                      p.activation,
                      std::array{alignmentOf(p.x), alignmentOf(p.weight), alignmentOf(p.bias), alignmentOf(p.addend),
                                 alignmentOf(p.y), alignmentOf(p.xScales), alignmentOf(p.weightScales)}};
}

cudaDataType_t elementOf(DType type) {
    return type == DType::F32 ? CUDA_R_32F : type == DType::BF16 ? CUDA_R_16BF : CUDA_R_16F;
}

/// Layers share a plan, so these are set for every product.
void setPointers(const Description& description, const Matmul& p) {
    set(description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
    if (p.xScales == nullptr) return;
    set(description, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, p.weightScales);
    set(description, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, p.xScales);
}

void useRowScales([[maybe_unused]] const Description& description) {
#if CUDART_VERSION >= 12090
    set<std::int32_t>(description, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    set<std::int32_t>(description, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
#endif
}

/// A row-major matrix, which cuBLASLt sees as its column-major transpose.
Layout layoutOf(int device, cudaDataType_t element, std::int64_t rows, std::int64_t width, std::int64_t pitch,
                bool isTransposed = false) {
    if (isTransposed) std::swap(rows, width);
    cublasLtMatrixLayout_t layout = nullptr;
    check(KEEL_CUBLASLT(cublasLtMatrixLayoutCreate)(&layout, element, width, rows, std::max(pitch, width)),
          "describing a matrix");
    return {layout, {device}};
}

struct MatmulPlan {
    Description description;
    Layout weight;
    Layout x;
    Layout y;
    cublasLtMatmulAlgo_t algorithm{};
};

template <class T>
T settingOf(const cublasLtMatmulAlgo_t& algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute) {
    T value{};
    std::size_t written = 0;
    check(KEEL_CUBLASLT(cublasLtMatmulAlgoConfigGetAttribute)(&algorithm, attribute, &value, sizeof value, &written),
          "choosing a kernel");
    return value;
}

bool isSound(const cublasLtMatmulAlgo_t& algorithm, const Matmul& p, int architecture) {
    const char* const mpsShare = std::getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE");
    const auto cluster = settingOf<std::uint16_t>(algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID);
    return !isKnownFaulty({.algorithm = settingOf<std::int32_t>(algorithm, CUBLASLT_ALGO_CONFIG_ID),
                           .splits = settingOf<std::int32_t>(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM),
                           .hasLargeClusters = cluster != CUBLASLT_CLUSTER_SHAPE_1x1x1 &&
                                               cluster != CUBLASLT_CLUSTER_SHAPE_2x1x1 &&
                                               cluster != CUBLASLT_CLUSTER_SHAPE_1x2x1,
                           .inputs = p.inputs,
                           .architecture = architecture,
                           .version = KEEL_CUBLASLT(cublasLtGetVersion)(),
                           .hasMpsLimit = mpsShare != nullptr && std::string_view{mpsShare} != "100"});
}

/// Takes the heuristic's first sound choice. Choosing by timing would make results differ from run to run.
std::optional<MatmulPlan> makePlan(int device, int architecture, cublasLtHandle_t handle, const Matmul& p,
                                   std::size_t workspaceBytes) {
    const auto epilogue = epilogueOf(p);
    if (!epilogue || (p.xScales != nullptr && !CublasLt::hasRowScales())) return std::nullopt;

    cublasLtMatmulDesc_t description = nullptr;
    check(KEEL_CUBLASLT(cublasLtMatmulDescCreate)(&description, CUBLAS_COMPUTE_32F, CUDA_R_32F),
          "describing a product");
    const cudaDataType_t operand = p.xScales != nullptr ? CUDA_R_8F_E4M3 : elementOf(p.type);
    MatmulPlan plan{{description, {device}},
                    layoutOf(device, operand, p.outputs, p.inputs, p.weightPitch, p.isWeightTransposed),
                    layoutOf(device, operand, p.rows, p.inputs, p.xPitch, p.isXTransposed),
                    layoutOf(device, elementOf(p.outputType), p.rows, p.outputs, p.yPitch)};
    set(plan.description, CUBLASLT_MATMUL_DESC_TRANSA, p.isWeightTransposed ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(plan.description, CUBLASLT_MATMUL_DESC_TRANSB, p.isXTransposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (p.batches > 1) {
        for (const auto& [layout, stride] : {std::pair{&plan.weight, p.weightStride},
                                             {&plan.x, p.xStride},
                                             {&plan.y, p.rows * std::max(p.yPitch, p.outputs)}}) {
            set(*layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<std::int32_t>(p.batches));
            set(*layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stride);
        }
    }
    set(plan.description, CUBLASLT_MATMUL_DESC_EPILOGUE, *epilogue);
    if (p.xScales != nullptr) useRowScales(plan.description);
    setPointers(plan.description, p);

    cublasLtMatmulPreference_t created = nullptr;
    check(KEEL_CUBLASLT(cublasLtMatmulPreferenceCreate)(&created), "describing a product");
    const Preference preference{created, {device}};
    set<std::uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspaceBytes);
    // Otherwise a split-K product may add its parts up in 16 bits.
    set<std::uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignmentOf(p.x));
    set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignmentOf(p.addend != nullptr ? p.addend : p.y));
    set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignmentOf(p.y));

    // The first choice nearly always serves. The runners-up may all be of its family, which loads by TMA, and then a
    // weight that is said to be aligned to only 8 bytes brings out another.
    constexpr int mostChoices = 8;
    for (const auto& [wanted, alignment] : {std::pair{1, 256U}, {mostChoices, 256U}, {mostChoices, 8U}}) {
        set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, std::min(alignmentOf(p.weight), alignment));
        std::array<cublasLtMatmulHeuristicResult_t, mostChoices> choices{};
        int found = 0;
        const cublasStatus_t status = KEEL_CUBLASLT(cublasLtMatmulAlgoGetHeuristic)(
            handle, description, plan.weight.get(), plan.x.get(), plan.y.get(), plan.y.get(), created, wanted,
            choices.data(), &found);
        if (status == CUBLAS_STATUS_NOT_SUPPORTED) break;
        check(status, "choosing a kernel");
        for (const cublasLtMatmulHeuristicResult_t& choice : std::span{choices}.first(found)) {
            if (choice.state != CUBLAS_STATUS_SUCCESS || !isSound(choice.algo, p, architecture)) continue;
            plan.algorithm = choice.algo;
            return plan;
        }
    }
    return std::nullopt;
}

}  // namespace

struct CublasLt::State {
    int device;
    int architecture;
    std::span<std::byte> workspace;
    Owned<cublasLtHandle_t, Destroy{}> handle;
    std::map<decltype(keyOf({})), std::optional<MatmulPlan>> plans;
};

CublasLt::CublasLt(int device, int architecture, std::span<std::byte> workspace)
    : state_(new State{device, architecture, workspace}) {}

CublasLt::~CublasLt() = default;

bool CublasLt::hasRowScales() {
    return CUDART_VERSION >= 12090 && KEEL_CUBLASLT(cublasLtGetVersion)() >= 120900;
}

cublasLtContext* CublasLt::handle() {
    if (!state_->handle) {
        const DeviceScope scope{state_->device};
        cublasLtHandle_t created = nullptr;
        check(KEEL_CUBLASLT(cublasLtCreate)(&created), "starting");
        state_->handle = {created, {state_->device}};
    }
    return state_->handle.get();
}

bool CublasLt::tryEnqueue(CUstream_st* stream, const Matmul& product) {
    const auto key = keyOf(product);
    auto known = state_->plans.find(key);
    if (known == state_->plans.end()) {
        known = state_->plans
                    .emplace(key, makePlan(state_->device, state_->architecture, handle(), product,
                                           state_->workspace.size()))
                    .first;
    }
    const std::optional<MatmulPlan>& plan = known->second;
    if (!plan) return false;

    setPointers(plan->description, product);
    const bool adds = product.addend != nullptr;
    const float beta = adds ? 1 : 0;
    check(KEEL_CUBLASLT(cublasLtMatmul)(handle(), plan->description.get(), &product.scale, product.weight,
                                        plan->weight.get(), product.x, plan->x.get(), &beta,
                                        adds ? product.addend : product.y, plan->y.get(), product.y, plan->y.get(),
                                        &plan->algorithm, state_->workspace.data(), state_->workspace.size(), stream),
          "enqueuing a product");
    return true;
}

}  // namespace keel
