#include "Devices/Cuda/Launch.cuh"
#include "Pipeline/Kernels/Batch/Tasks.h"
#include "Pipeline/Kernels/Colour/Colour.h"

namespace keel::kernels {
namespace {

constexpr int warps = 8;
constexpr int rowsPerBlock = 4 * warps;
constexpr int run = 8;  // The pixels that a thread makes at a time.
constexpr int stretch = run * warpLanes;

/// Chroma upsampling, as libjpeg's "fancy upsampling". An axis that is halved blends the two nearest samples 3 to 1,
/// and any other repeats them. Neighbouring pixels round their halves in opposite ways, so that the blend has no bias.
class ChromaRow {
public:
    __device__ ChromaRow(const PlanarImage& image, int y)
        : across_(image.chromaAcross), lastColumn_(ceilDiv(image.width, across_) - 1), isLower_(y % 2) {
        blendsAcross_ = across_ == 2 && image.chromaDown <= 2 && lastColumn_ >= 2;
        blendsDown_ = image.chromaDown == 2 && (across_ == 1 || blendsAcross_);
        const int row = y / image.chromaDown;
        const int lastRow = ceilDiv(image.height, image.chromaDown) - 1;
        near_ = std::int64_t{row} * image.chromaPitch;
        far_ = blendsDown_ ? std::int64_t{min(max(row + 2 * isLower_ - 1, 0), lastRow)} * image.chromaPitch : near_;
    }

    /// The samples from x on, less 128. With no plane they are zero.
    __device__ void read(const std::uint8_t* __restrict__ plane, int x, int (&samples)[run]) const {
        const auto column = [&](int i) { return 3 * plane[near_ + i] + plane[far_ + i]; };
        if (plane == nullptr || !blendsAcross_) {
            for (int i = 0; i < run; ++i)
                samples[i] = plane == nullptr
                                 ? 0
                                 : ((column(across_ == 1 ? x + i : (x + i) / across_) + 1 + isLower_) >> 2) - 128;
            return;
        }
        const int first = x / 2;
        const auto near = *reinterpret_cast<const std::uint32_t*>(plane + near_ + first);
        const auto far = *reinterpret_cast<const std::uint32_t*>(plane + far_ + first);
        int columns[run / 2 + 2]{column(max(first - 1, 0))};
        for (int i = 0; i < run / 2; ++i)
            columns[i + 1] = first + i <= lastColumn_ ? 3 * (near >> 8 * i & 255) + (far >> 8 * i & 255) : columns[i];
        columns[run / 2 + 1] = column(min(first + run / 2, lastColumn_));
        for (int i = 0; i < run; ++i) {
            const int isRight = i % 2;
            const int sum = 3 * columns[i / 2 + 1] + columns[i / 2 + 2 * isRight];
            samples[i] = ((sum + (blendsDown_ ? 8 - isRight : 4 + 4 * isRight)) >> 4) - 128;
        }
    }

private:
    int across_;
    int lastColumn_;
    int isLower_;
    bool blendsAcross_;
    bool blendsDown_;
    std::int64_t near_;
    std::int64_t far_;
};

/// Adds a difference in units of 2^-16.
__device__ std::uint8_t shifted(int luma, int difference) {
    return min(max(luma + ((difference + (1 << 15)) >> 16), 0), 255);
}

/// Writes a run of pixels, even past the row's end.
__device__ void makePixels(const PlanarImage& image, const ChromaRow& chroma, const std::uint8_t* lumaRow, int x,
                           std::uint8_t* pixels) {
    const auto lumas = *reinterpret_cast<const std::uint64_t*>(lumaRow + x);
    int blue[run];
    int red[run];
    chroma.read(image.blue, x, blue);
    chroma.read(image.red, x, red);
    std::uint8_t colours[run][3];
    for (int i = 0; i < run; ++i) {
        const int luma = lumas >> 8 * i & 255;
        colours[i][0] = shifted(luma, 91881 * red[i]);
        colours[i][1] = shifted(luma, -22554 * blue[i] - 46802 * red[i]);
        colours[i][2] = shifted(luma, 116130 * blue[i]);
    }
    if (image.space == ColourSpace::GreyOfRgb) {
        for (int i = 0; i < run; ++i) pixels[i] = greyOf(colours[i][0], colours[i][1], colours[i][2]);
        return;
    }
    if (image.space == ColourSpace::YCbCr) {
        for (int i = 0; i < run; ++i) rgbToYCbCr(colours[i]);
    }
    const int first = image.space == ColourSpace::Bgr ? 2 : 0;
    for (int i = 0; i < run; ++i) {
        pixels[3 * i + first] = colours[i][0];
        pixels[3 * i + 1] = colours[i][1];
        pixels[3 * i + 2 - first] = colours[i][2];
    }
}

/// By a warp, in wide stores. Both places must be equally far from alignment.
__device__ void copyOut(std::uint8_t* to, const std::uint8_t* from, int bytes) {
    constexpr int wide = sizeof(uint4);
    const int lane = threadIdx.x % warpLanes;
    const int head = min(bytes, static_cast<int>(-reinterpret_cast<std::uintptr_t>(to) % wide));
    const int tail = bytes - (bytes - head) % wide;
    for (int i = head + lane * wide; i < tail; i += warpLanes * wide)
        *reinterpret_cast<uint4*>(to + i) = *reinterpret_cast<const uint4*>(from + i);
    if (const int i = lane < wide ? lane : tail + lane - wide; i < (lane < wide ? head : bytes)) to[i] = from[i];
}

__device__ void makeRow(const PlanarImage& image, int y, uint4* staging) {
    const Region& wanted = image.wanted;
    const std::uint8_t* const lumaRow = image.luma + std::int64_t{y} * image.lumaPitch;
    const int channels = channelsOf(image.space);
    std::uint8_t* const row = image.pixels + std::int64_t{y - wanted.top} * wanted.width * channels;
    const int lane = threadIdx.x % warpLanes;
    if (image.space == ColourSpace::Grey) {
        for (int x = lane; x < wanted.width; x += warpLanes) row[x] = lumaRow[wanted.left + x];
        return;
    }
    const ChromaRow chroma{image, y};
    const int surplus = wanted.left % run;  // Runs are aligned in the planes.
    auto* const staged = reinterpret_cast<std::uint8_t*>(staging) +
                         (reinterpret_cast<std::uintptr_t>(row) - surplus * channels) % sizeof(uint4);
    for (int first = wanted.left - surplus; first < wanted.right(); first += stretch) {
        if (const int x = first + lane * run; x < wanted.right())
            makePixels(image, chroma, lumaRow, x, staged + lane * run * channels);
        __syncwarp();
        const int start = max(first, wanted.left);
        copyOut(row + (start - wanted.left) * channels, staged + (start - first) * channels,
                (min(first + stretch, wanted.right()) - start) * channels);
        __syncwarp();
    }
}

__global__ void __launch_bounds__(warps* warpLanes, 4) interleave(TaskOwners<PlanarImage> images) {
    __shared__ uint4 staging[warps][3 * stretch / sizeof(uint4) + 1];
    pdlWaitAndTrigger();
    const PlanarImage image = images.of(blockIdx.x);
    const int top = image.wanted.top + static_cast<int>(blockIdx.x - image.firstTask) * rowsPerBlock;
    const int warp = threadIdx.x / warpLanes;
    for (int y = top + warp; y < min(top + rowsPerBlock, image.wanted.bottom()); y += warps)
        makeRow(image, y, staging[warp]);
}

}  // namespace

void interleavePlanes(const KernelContext& context, std::span<PlanarImage> images) {
    std::int64_t tasks = 0;
    for (PlanarImage& image : images) {
        image.firstTask = tasks;
        tasks += ceilDiv(image.wanted.height, rowsPerBlock);
    }
    launchKernel(CudaQueue{context.gpu.stream, context.gpu.multiprocessors}, interleave, {tasks, warps * warpLanes},
                 TaskOwners<PlanarImage>{context.scratchpad->toGpu(images), static_cast<int>(images.size())});
}

}  // namespace keel::kernels
