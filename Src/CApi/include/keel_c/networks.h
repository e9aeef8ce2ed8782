/// Part of keel.h: networks of your own.
#ifndef KEEL_C_NETWORKS_H
#define KEEL_C_NETWORKS_H

#include "common.h"

#ifdef __cplusplus
extern "C" {
#endif

/// Operations in order, at fixed shapes. A call that fails leaves it as it was.
typedef struct KeelNetworkGraph KeelNetworkGraph;
/// A graph on its device, with all its memory allocated.
typedef struct KeelNetwork KeelNetwork;
/// Stands for a tensor or a number in one graph. It is never zero.
typedef int32_t KeelValue;

typedef struct KeelValueInfo {
    size_t size;
    KeelType type;
    size_t rank;
    int64_t shape[8];
    size_t bytes;
} KeelValueInfo;

/// `target` is "cpu" or "cuda:N", or null for the first GPU if there is one. For a footprint alone it may be a card
/// that is not here, such as "h100". On the CPU, zero `threads` means one for each core.
KEEL_API KeelStatus keelNetworkGraphCreate(const char* target, int32_t threads, KeelNetworkGraph** graph);
KEEL_API void keelNetworkGraphDestroy(KeelNetworkGraph* graph);

/// Zeros until keelNetworkWrite() fills it, and kept between runs.
KEEL_API KeelStatus keelNetworkGraphAddInput(KeelNetworkGraph* graph, const char* name, KeelType type,
                                             const int64_t* shape, size_t rank, KeelValue* value);
/// The stored tensor of this name, converted as it loads. Layers declare their own.
KEEL_API KeelStatus keelNetworkGraphAddWeight(KeelNetworkGraph* graph, const char* name, KeelType type,
                                              const int64_t* shape, size_t rank, KeelValue* value);
KEEL_API KeelStatus keelNetworkGraphAddConstant(KeelNetworkGraph* graph, const char* name, KeelType type,
                                                const int64_t* shape, size_t rank, const void* data, size_t size,
                                                KeelValue* value);
/// An input for arithmetic, comparisons and "where".
KEEL_API KeelStatus keelNetworkGraphAddNumber(KeelNetworkGraph* graph, double number, KeelValue* value);
/// Adds one of the operations that the manual lists, such as "exp" or "convolution". A layer loads NAME.weight and
/// NAME.bias, and for the rest `name` may be null. `options` is a JSON object, or null. `outputs` may overlap `inputs`.
KEEL_API KeelStatus keelNetworkGraphAddOperation(KeelNetworkGraph* graph, const char* operation, const char* name,
                                                 const KeelValue* inputs, size_t inputCount, const char* options,
                                                 KeelValue* outputs, size_t outputCount);
/// Keeps an operation's result for keelNetworkRead().
KEEL_API KeelStatus keelNetworkGraphAddOutput(KeelNetworkGraph* graph, const char* name, KeelValue value);
KEEL_API KeelStatus keelNetworkGraphGetValue(const KeelNetworkGraph* graph, KeelValue value, KeelValueInfo* info);
/// It needs no GPU and no weights.
KEEL_API KeelStatus keelNetworkGraphFootprint(const KeelNetworkGraph* graph, KeelFootprint* footprint);

/// `weights` is a safetensors file or a folder that has one, or null if the graph has no weights. The network does not
/// need the graph afterwards.
KEEL_API KeelStatus keelNetworkLoad(const KeelNetworkGraph* graph, const char* weights, KeelNetwork** network);
KEEL_API void keelNetworkDestroy(KeelNetwork* network);
/// Copies all of an input's bytes from the host.
KEEL_API KeelStatus keelNetworkWrite(KeelNetwork* network, const char* name, const void* data, size_t size);
/// On a GPU it does not wait.
KEEL_API KeelStatus keelNetworkRun(KeelNetwork* network);
/// Waits for the runs so far, and copies all of a tensor's bytes to the host.
KEEL_API KeelStatus keelNetworkRead(KeelNetwork* network, const char* name, void* data, size_t size);

// The same with memory on the network's device. On a GPU each copy is in order with the network's runs and with the
// work on `stream`. A null stream follows the default one, and waits. A network on the CPU takes no other.

KEEL_API KeelStatus keelNetworkWriteFromDevice(KeelNetwork* network, const char* name, const void* data, size_t size,
                                               KeelStream stream);
KEEL_API KeelStatus keelNetworkReadToDevice(KeelNetwork* network, const char* name, void* data, size_t size,
                                            KeelStream stream);

#ifdef __cplusplus
}
#endif

#endif
