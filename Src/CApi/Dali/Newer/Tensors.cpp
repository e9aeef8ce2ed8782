// Tensor lists and tensors.

#include <functional>
#include <memory>

#include "CApi/Dali/Newer/Samples.h"

using namespace keel;
using namespace keel::capi;

namespace {

/// Calls a member, or any function of the samples.
template <class Work, class... Arguments>
daliResult_t call(Samples* samples, const Work& work, const Arguments&... arguments) {
    return attempt([&] { std::invoke(work, objectOf(samples), arguments...); });
}

/// The same, and stores what it returns.
template <class Answer, class Question, class... Arguments>
daliResult_t ask(Samples* samples, Answer* answer, const Question& question, const Arguments&... arguments) {
    return attempt([&] {
        Samples& asked = objectOf(samples);
        *required(answer, "result") = std::invoke(question, asked, arguments...);
    });
}

template <class Handle>
daliResult_t addReferences(Handle* samples, int change, int* count) {
    return attempt([&] {
        const int left = objectOf(samples).references += change;
        if (left == 0) delete samples;
        if (count != nullptr) *count = left;
    });
}

daliResult_t getShape(Samples* samples, int* count, int* rank, const int64_t** extents) {
    return call(samples, [&](const Samples& all) {
        if (count != nullptr) *count = all.count();
        if (rank != nullptr) *rank = all.rank();
        if (extents != nullptr) *extents = all.extents();
    });
}

daliResult_t getStream(Samples* samples, cudaStream_t* answer) {
    return attempt([&] {
        const Stream stream = objectOf(samples).stream();
        *required(answer, "result") = stream.value_or(nullptr);
        return stream ? DALI_SUCCESS : DALI_NO_DATA;
    });
}

daliResult_t getReadyEvent(Samples* samples, cudaEvent_t* event) {
    const daliResult_t result = ask(samples, event, &Samples::readyEvent);
    return result == DALI_SUCCESS && *event == nullptr ? DALI_NO_DATA : result;
}

daliResult_t ensureReadyEvent(Samples* samples, cudaEvent_t* event) {
    cudaEvent_t unwanted = nullptr;
    return ask(samples, event != nullptr ? event : &unwanted, &Samples::ensureReadyEvent);
}

}  // namespace

daliResult_t daliTensorListCreate(daliTensorList_h* list, daliBufferPlacement_t placement) {
    return attempt([&] {
        *required(list, "list") = nullptr;
        *list = new DaliTensorList{placement};
    });
}

daliResult_t daliTensorCreate(daliTensor_h* tensor, daliBufferPlacement_t placement) {
    return attempt([&] {
        *required(tensor, "tensor") = nullptr;
        auto made = std::make_unique<DaliTensor>(placement);
        made->makeEmptySample();
        *tensor = made.release();
    });
}

daliResult_t daliTensorListViewAsTensor(daliTensorList_h list, daliTensor_h* tensor) {
    return call(list, [&](const Samples& samples) {
        *required(tensor, "tensor") = nullptr;
        auto view = std::make_unique<DaliTensor>(samples.placement());
        view->attachWhole(samples);
        *tensor = view.release();
    });
}

daliResult_t daliTensorListResize(daliTensorList_h list, int samples, int rank, const int64_t* shapes,
                                  daliDataType_t type, const char* layout) {
    return call(list, &Samples::resize, ForeignShapes{samples, rank, shapes, type, layout});
}

daliResult_t daliTensorResize(daliTensor_h tensor, int rank, const int64_t* shape, daliDataType_t type,
                              const char* layout) {
    return call(tensor, &Samples::resize, ForeignShapes{1, rank, shape, type, layout});
}

daliResult_t daliTensorListAttachBuffer(daliTensorList_h list, int samples, int rank, const int64_t* shapes,
                                        daliDataType_t type, const char* layout, void* data, const ptrdiff_t* offsets,
                                        daliDeleter_t deleter) {
    return call(list, &Samples::attachBuffer, ForeignShapes{samples, rank, shapes, type, layout}, data, offsets,
                deleter);
}

daliResult_t daliTensorAttachBuffer(daliTensor_h tensor, int rank, const int64_t* shape, daliDataType_t type,
                                    const char* layout, void* data, daliDeleter_t deleter) {
    return call(tensor, &Samples::attachBuffer, ForeignShapes{1, rank, shape, type, layout}, data, nullptr, deleter);
}

daliResult_t daliTensorListAttachSamples(daliTensorList_h list, int samples, int rank, daliDataType_t type,
                                         const char* layout, const daliTensorDesc_t* descriptions,
                                         const daliDeleter_t* deleters) {
    return call(list, &Samples::attachSamples, ForeignShapes{samples, rank, nullptr, type, layout}, descriptions,
                deleters);
}

daliResult_t daliTensorListGetShape(daliTensorList_h list, int* samples, int* rank, const int64_t** shapes) {
    return getShape(list, samples, rank, shapes);
}

daliResult_t daliTensorGetShape(daliTensor_h tensor, int* rank, const int64_t** shape) {
    return getShape(tensor, nullptr, rank, shape);
}

daliResult_t daliTensorListGetTensorDesc(daliTensorList_h list, daliTensorDesc_t* description, int sample) {
    return ask(list, description, &Samples::describe, sample);
}

daliResult_t daliTensorGetDesc(daliTensor_h tensor, daliTensorDesc_t* description) {
    return ask(tensor, description, &Samples::describe, 0);
}

daliResult_t daliTensorListGetSourceInfo(daliTensorList_h list, const char** source, int sample) {
    return ask(list, source, &Samples::source, sample);
}

daliResult_t daliTensorGetSourceInfo(daliTensor_h tensor, const char** source) {
    return ask(tensor, source, &Samples::source, 0);
}

daliResult_t daliTensorListSetSourceInfo(daliTensorList_h list, int sample, const char* source) {
    return call(list, &Samples::setSource, sample, source);
}

daliResult_t daliTensorSetSourceInfo(daliTensor_h tensor, const char* source) {
    return call(tensor, &Samples::setSource, 0, source);
}

daliResult_t daliTensorListIncRef(daliTensorList_h list, int* count) {
    return addReferences(list, 1, count);
}

daliResult_t daliTensorIncRef(daliTensor_h tensor, int* count) {
    return addReferences(tensor, 1, count);
}

daliResult_t daliTensorListDecRef(daliTensorList_h list, int* count) {
    return addReferences(list, -1, count);
}

daliResult_t daliTensorDecRef(daliTensor_h tensor, int* count) {
    return addReferences(tensor, -1, count);
}

daliResult_t daliTensorListRefCount(daliTensorList_h list, int* count) {
    return ask(list, count, &Samples::references);
}

daliResult_t daliTensorRefCount(daliTensor_h tensor, int* count) {
    return ask(tensor, count, &Samples::references);
}

daliResult_t daliTensorListGetBufferPlacement(daliTensorList_h list, daliBufferPlacement_t* placement) {
    return ask(list, placement, &Samples::placement);
}

daliResult_t daliTensorGetBufferPlacement(daliTensor_h tensor, daliBufferPlacement_t* placement) {
    return ask(tensor, placement, &Samples::placement);
}

daliResult_t daliTensorListGetByteSize(daliTensorList_h list, size_t* bytes) {
    return ask(list, bytes, &Samples::bytes);
}

daliResult_t daliTensorGetByteSize(daliTensor_h tensor, size_t* bytes) {
    return ask(tensor, bytes, &Samples::bytes);
}

daliResult_t daliTensorListGetDType(daliTensorList_h list, daliDataType_t* type) {
    return ask(list, type, &Samples::type);
}

daliResult_t daliTensorGetDType(daliTensor_h tensor, daliDataType_t* type) {
    return ask(tensor, type, &Samples::type);
}

daliResult_t daliTensorListGetLayout(daliTensorList_h list, const char** layout) {
    return ask(list, layout, &Samples::layout);
}

daliResult_t daliTensorGetLayout(daliTensor_h tensor, const char** layout) {
    return ask(tensor, layout, &Samples::layout);
}

daliResult_t daliTensorListSetLayout(daliTensorList_h list, const char* layout) {
    return call(list, &Samples::setLayout, layout);
}

daliResult_t daliTensorSetLayout(daliTensor_h tensor, const char* layout) {
    return call(tensor, &Samples::setLayout, layout);
}

daliResult_t daliTensorListSetStream(daliTensorList_h list, const cudaStream_t* stream, daliBool synchronize) {
    return call(list, &Samples::setStream, streamAt(stream), synchronize != 0);
}

daliResult_t daliTensorSetStream(daliTensor_h tensor, const cudaStream_t* stream, daliBool synchronize) {
    return call(tensor, &Samples::setStream, streamAt(stream), synchronize != 0);
}

daliResult_t daliTensorListGetStream(daliTensorList_h list, cudaStream_t* stream) {
    return getStream(list, stream);
}

daliResult_t daliTensorGetStream(daliTensor_h tensor, cudaStream_t* stream) {
    return getStream(tensor, stream);
}

daliResult_t daliTensorListGetReadyEvent(daliTensorList_h list, cudaEvent_t* event) {
    return getReadyEvent(list, event);
}

daliResult_t daliTensorGetReadyEvent(daliTensor_h tensor, cudaEvent_t* event) {
    return getReadyEvent(tensor, event);
}

daliResult_t daliTensorListGetOrCreateReadyEvent(daliTensorList_h list, cudaEvent_t* event) {
    return ensureReadyEvent(list, event);
}

daliResult_t daliTensorGetOrCreateReadyEvent(daliTensor_h tensor, cudaEvent_t* event) {
    return ensureReadyEvent(tensor, event);
}

daliResult_t daliTensorListCopyOut(daliTensorList_h list, void* to, daliBufferPlacement_t placement,
                                   const cudaStream_t* stream, daliCopyFlags_t flags) {
    return call(list, &Samples::copyTo, to, placement, streamAt(stream), (flags & DALI_COPY_SYNC) != 0);
}

daliResult_t daliTensorCopyOut(daliTensor_h tensor, void* to, daliBufferPlacement_t placement,
                               const cudaStream_t* stream, daliCopyFlags_t flags) {
    return call(tensor, &Samples::copyTo, to, placement, streamAt(stream), (flags & DALI_COPY_SYNC) != 0);
}
