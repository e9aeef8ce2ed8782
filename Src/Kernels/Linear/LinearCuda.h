#pragma once

#include <cstddef>
#include <cstdint>

#include "Kernels/Linear/Linear.h"
#include "Kernels/Linear/SwappedTiling.h"

// The kernels behind each LinearPath.
namespace keel::kernels {

/// How many stages of a ring fit in a block's shared memory beside `otherBytes`. Throws std::runtime_error if none
/// does.
int countStages(const CudaQueue& queue, std::size_t stageBytes, std::size_t otherBytes);

/// x, the weight and the norm's parameters must be aligned to 16 bytes.
void launchFewRows(const CudaQueue& queue, const LinearProblem& problem);
/// The special case of launchFewRows for one row and weights of four bits. Returns false, having done nothing, for any
/// other problem, or if the norm does more than scale x.
bool tryOneRow(const CudaQueue& queue, const LinearProblem& problem);
/// Returns false, having done nothing, for what only the launch can tell: a card without sm_90a, an operand that is not
/// aligned to 16 bytes, an activation with a residual, or many rows with neither an activation nor a bias.
bool tryDense(const CudaQueue& queue, const LinearProblem& problem);
void launchTiled(const CudaQueue& queue, const LinearProblem& problem);
/// For these two, every operand must be aligned to 16 bytes.
void launchSwapped(const CudaQueue& queue, const LinearProblem& problem, const swapped::Tiling& tiling);
void launchGated(const CudaQueue& queue, const LinearProblem& problem);

/// AtOnce lets a product of Keel's own fetch its weights while the previous operation still runs. See Launch.cuh.
enum class PdlTrigger : std::uint8_t { AfterWaiting, AtOnce };

/// Writes x to the scratch, for a problem that has a norm, or rounds its input to FP8, or both.
void launchPrepareInput(const CudaQueue& queue, const LinearProblem& problem, PdlTrigger trigger);
/// Does so if the problem needs it, and gives the problem whose x is ready for a product of Keel's own.
LinearProblem withPreparedInput(const CudaQueue& queue, LinearProblem problem);

}  // namespace keel::kernels
