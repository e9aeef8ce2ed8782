#include <algorithm>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "CApi/Dali/Newer/Samples.h"

namespace keel::capi {
namespace {

std::string checkedLayout(const char* layout, int rank) {
    const std::string_view letters = layout != nullptr ? layout : "";
    if (letters.empty() || std::ssize(letters) == rank) return std::string{letters};
    throw std::invalid_argument(formatted("the layout '{}' does not have a letter for each of {} axes", letters, rank));
}

}  // namespace

void Samples::Data::placeAt(void* data) {
    if (starts.back() > 0) required(data, "data");
    for (std::size_t i = 0; i < addresses.size(); ++i) addresses[i] = static_cast<std::byte*>(data) + starts[i];
}

Samples::Data Samples::shaped(const ForeignShapes& shapes) const {
    const auto [count, rank, extents, type, layout] = shapes;
    const std::optional<DType> element = detail::typeOfCode(type);
    if (!element) throw DaliError{DALI_ERROR_INVALID_OPERATION, formatted("{} is not a type of element", +type)};
    if (count < 0) throw std::invalid_argument(formatted("expected zero samples or more, found {}", count));
    if (rank < 0 || rank > TensorShape::maxRank) {
        throw std::invalid_argument(formatted("expected a rank from 0 to {}, found {}", TensorShape::maxRank, rank));
    }
    const std::span all = arrayOf(extents, static_cast<std::size_t>(count) * rank, "shapes");
    std::vector<TensorShape> samples;
    samples.reserve(count);
    for (std::size_t i = 0; std::cmp_less(i, count); ++i) samples.emplace_back(all.subspan(i * rank, rank));

    const bool keepsLayout = layout == nullptr && rank == data_.rank;
    Data data{type, rank, {all.begin(), all.end()}, keepsLayout ? data_.layout : checkedLayout(layout, rank)};
    for (const TensorShape& sample : TensorListShape{std::move(samples)}) {
        data.starts.push_back(data.starts.back() + sample.elements() * sizeOf(*element));
    }
    data.addresses.resize(count);
    data.sources.resize(count);
    return data;
}

std::shared_ptr<void> Samples::ownerOf(void* data, daliDeleter_t deleter) const {
    return {data, [deleter, stream = stream_](void* ended) {
                const auto [context, destroyContext, deleteBuffer] = deleter;
                if (deleteBuffer != nullptr) deleteBuffer(context, ended, *stream ? &**stream : nullptr);
                if (destroyContext != nullptr && context != nullptr) destroyContext(context);
            }};
}

void Samples::resize(const ForeignShapes& shapes) {
    Data data = shaped(shapes);
    const std::size_t wanted = data.starts.back();
    if (wanted > 0) {
        const bool fits = wanted <= data_.capacity;
        data.owners = fits ? data_.owners : std::vector{allocateIn(placement_, wanted)};
        data.capacity = fits ? data_.capacity : wanted;
        data.placeAt(data.owners.front().get());
    }
    data_ = std::move(data);
}

void Samples::attachBuffer(const ForeignShapes& shapes, void* data, const std::ptrdiff_t* offsets,
                           daliDeleter_t deleter) {
    Data attached = shaped(shapes);
    attached.placeAt(data);
    for (int i = 0; offsets != nullptr && i < shapes.samples; ++i) {
        attached.addresses[i] = static_cast<std::byte*>(data) + offsets[i];
    }
    attached.owners = {ownerOf(data, deleter)};
    data_ = std::move(attached);
}

void Samples::attachSamples(const ForeignShapes& shapes, const daliTensorDesc_t* descriptions,
                            const daliDeleter_t* deleters) {
    const std::span samples = arrayOf(descriptions, std::max(shapes.samples, 0), "descriptions");
    ForeignShapes all = shapes;
    if (!samples.empty()) {
        if (all.rank < 0) all.rank = samples.front().ndim;
        if (all.type == DALI_NO_TYPE) all.type = samples.front().dtype;
        if (all.layout == nullptr) all.layout = samples.front().layout;
    }
    std::vector<std::int64_t> extents;
    for (const daliTensorDesc_t& sample : samples) {
        const bool hasOtherLayout =
            sample.layout != nullptr && (all.layout == nullptr || std::string_view{sample.layout} != all.layout);
        if (sample.ndim != all.rank || sample.dtype != all.type || hasOtherLayout) {
            throw std::invalid_argument(
                formatted("sample {} differs from the list in its rank, type or layout", &sample - samples.data()));
        }
        const std::span shape = arrayOf(sample.shape, std::clamp(sample.ndim, 0, TensorShape::maxRank), "shape");
        extents.insert(extents.end(), shape.begin(), shape.end());
    }
    all.extents = extents.data();

    Data attached = shaped(all);
    for (std::size_t i = 0; i < samples.size(); ++i) {
        const bool isEmpty = attached.starts[i] == attached.starts[i + 1];
        attached.addresses[i] = isEmpty ? samples[i].data : required(samples[i].data, "data");
    }
    for (std::size_t i = 0; deleters != nullptr && i < samples.size(); ++i) {
        attached.owners.push_back(ownerOf(samples[i].data, deleters[i]));
    }
    data_ = std::move(attached);
}

void Samples::attachOutput(const std::shared_ptr<const PipelineOutputs>& outputs, std::size_t output, Stream stream) {
    const TensorListView& view = (*outputs)[output];
    std::vector<std::int64_t> extents;
    for (const TensorShape& sample : view.shape()) {
        extents.insert(extents.end(), sample.extents().begin(), sample.extents().end());
    }
    Data attached = shaped({static_cast<int>(view.size()), view.shape().rank(), extents.data(),
                            static_cast<daliDataType_t>(detail::codeOfType(view.type())), view.layout().c_str()});
    for (std::size_t i = 0; i < view.size(); ++i) {
        attached.addresses[i] = view[i].data;
        attached.sources[i] = outputs->origin(output, i);
    }
    attached.outputs = outputs;
    attached.output = output;
    data_ = std::move(attached);
    *stream_ = stream;
}

void Samples::attachWhole(const Samples& list) {
    const Data& from = list.data_;
    const std::span first = std::span{from.extents}.first(list.count() > 0 ? from.rank : 0);
    bool isDense = list.count() > 0;
    for (std::size_t i = 1; isDense && i < from.addresses.size(); ++i) {
        isDense = from.addresses[i] == static_cast<std::byte*>(from.addresses.front()) + from.starts[i] &&
                  std::ranges::equal(first, std::span{from.extents}.subspan(i * first.size(), first.size()));
    }
    if (!isDense) throw std::logic_error("only samples of one shape that lie back to back can be seen as a tensor");

    Data whole = from;
    whole.rank = from.rank + 1;
    whole.extents = {list.count()};
    whole.extents.insert(whole.extents.end(), first.begin(), first.end());
    if (!whole.layout.empty()) whole.layout.insert(0, "N");
    whole.starts = {0, list.bytes()};
    whole.addresses.resize(1);
    whole.sources = {""};
    data_ = std::move(whole);
    *stream_ = list.stream();
    ready_ = list.ready_;
}

daliTensorDesc_t Samples::describe(int sample) const {
    void* const data = entryOf(data_.addresses, sample, "sample");
    return {rank(), extents() + static_cast<std::ptrdiff_t>(sample) * rank(), type(), layout(), data};
}

ForeignBatch Samples::asBatch() const noexcept {
    return {type(),  data_.addresses.size(), static_cast<std::size_t>(rank()), extents(), layout(),
            nullptr, data_.addresses.data()};
}

void Samples::setLayout(const char* layout) {
    data_.layout = checkedLayout(layout, rank());
}

void Samples::setSource(int sample, const char* source) {
    entryOf(data_.sources, sample, "sample") = source != nullptr ? source : "";
}

void Samples::setStream(Stream stream, bool synchronizes) {
    if (synchronizes && *stream_) waitFor(**stream_, placement_.device_id, stream);
    if (data_.outputs && stream && stream != *stream_) {
        // The pipeline knows only the stream of the pop, so this one's work must end before the buffers go back.
        data_.owners.emplace_back(nullptr, [outputs = data_.outputs, stream, device = placement_.device_id](void*) {
            attempt([&] { waitFor(*stream, device, std::nullopt); });
        });
    }
    *stream_ = stream;
}

cudaEvent_t Samples::ensureReadyEvent() {
    if (!ready_) ready_ = makeEvent(placement_);
    return ready_.get();
}

CopyOptions Samples::prepareCopy(Stream stream, bool waits) const {
    if (!stream) stream = *stream_;
    // The host may be the one that copies pinned memory.
    if (ready_) waitFor(ready_.get(), isOnGpu(placement_) ? stream : std::nullopt);
    // Nothing would keep the memory for a copy on any stream but the one that its deleter is told of.
    return {.onGpu = isOnGpu(placement_), .stream = stream, .wait = waits || stream != *stream_};
}

void Samples::copyTo(void* to, const daliBufferPlacement_t& placement, Stream stream, bool waits) const {
    if (bytes() > 0) required(to, "to");
    const bool toGpu = isOnGpu(checked(placement));
    const CopyOptions options = prepareCopy(stream, waits);
    if (data_.outputs) return data_.outputs->copy(data_.output, to, {toGpu, options.stream, waits});

    const bool usesGpu = toGpu || options.onGpu;
    cudaStream_t queue = options.stream.value_or(nullptr);
    for (std::size_t i = 0; i < data_.addresses.size(); ++i) {
        const std::size_t size = data_.starts[i + 1] - data_.starts[i];
        if (size == 0) continue;
        void* const place = static_cast<std::byte*>(to) + data_.starts[i];
        if (usesGpu) {
            enqueueCopy(place, data_.addresses[i], size, queue);
        } else {
            std::memcpy(place, data_.addresses[i], size);
        }
    }
    if (usesGpu && (options.wait || !options.stream)) waitFor(queue, placement_.device_id, std::nullopt);
}

}  // namespace keel::capi
