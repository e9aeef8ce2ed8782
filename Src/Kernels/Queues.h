#pragma once

// A kernel family declares one `launch` for each device. These are their first arguments.
namespace keel {

struct CudaQueue;
class ThreadPool;

}  // namespace keel
