#include "Devices/Cuda/Curand.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "Compute/Arithmetic.h"
#include "Devices/Cuda/Convert.h"
#include "Devices/Cuda/LibraryError.h"
#include "Devices/Cuda/ToolkitLibrary.h"

namespace keel {
namespace {

const ToolkitLibrary& library() {
    static const ToolkitLibrary loaded{"cuRAND", "libcurand.so." + std::to_string(CURAND_VER_MAJOR),
                                       KEEL_CURAND_FOLDER};
    return loaded;
}

#define KEEL_CURAND(function) KEEL_FROM(library, function)

void check(curandStatus_t status, std::string_view action) {
    if (status == CURAND_STATUS_ALLOCATION_FAILED)
        throwOutOfMemory("cuRAND ran out of memory while " + std::string{action});
    if (status != CURAND_STATUS_SUCCESS) throwLibraryError("cuRAND", action, "status " + std::to_string(status));
}

}  // namespace

Curand::Curand(int device, const CudaQueue& queue, std::span<std::byte> workspace, std::uint64_t seed)
    : queue_(queue), draws_(reinterpret_cast<float*>(workspace.data()), workspace.size() / sizeof(float)) {
    curandGenerator_t created = nullptr;
    check(KEEL_CURAND(curandCreateGenerator)(&created, CURAND_RNG_PSEUDO_PHILOX4_32_10), "starting");
    generator_ = {created, {device}};
    restart(seed);
}

curandGenerator_t Curand::generator() {
    check(KEEL_CURAND(curandSetStream)(generator_.get(), queue_.stream), "taking the stream");
    return generator_.get();
}

void Curand::returnToQueue() noexcept {
    KEEL_CURAND(curandSetStream)(generator_.get(), queue_.stream);
}

curandStatus_t Curand::destroy(curandGenerator_t generator) {
    return KEEL_CURAND(curandDestroyGenerator)(generator);
}

void Curand::restart(std::uint64_t seed) {
    check(KEEL_CURAND(curandSetPseudoRandomGeneratorSeed)(generator(), seed), "seeding");
    check(KEEL_CURAND(curandSetGeneratorOffset)(generator(), 0), "seeding");  // A new seed alone does not rewind.
    check(KEEL_CURAND(curandGenerateSeeds)(generator()), "seeding");
}

void Curand::fill(const TensorView& tensor, Distribution distribution, float scale, float shift) {
    const auto elements = static_cast<std::size_t>(tensor.shape.elements());
    for (std::size_t done = 0; done < elements; done += draws_.size()) {
        const std::size_t count = std::min(elements - done, draws_.size());
        check(distribution == Distribution::Uniform
                  ? KEEL_CURAND(curandGenerateUniform)(generator(), draws_.data(), count)
                  : KEEL_CURAND(curandGenerateNormal)(generator(), draws_.data(), roundUp(count, 2), 0,
                                                      1),  // Drawn in pairs.
              "drawing");
        enqueueConversion(queue_,
                          {.from = draws_.data(),
                           .rows = 1,
                           .columns = static_cast<std::int64_t>(count),
                           .to = tensor.as<std::byte>() + done * sizeOf(tensor.type),
                           .toType = tensor.type},
                          scale, shift);
    }
}

}  // namespace keel
