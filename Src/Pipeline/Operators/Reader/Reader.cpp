#include <filesystem>
#include <optional>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "Common/Format.h"
#include "Formats/Support/File.h"
#include "Pipeline/Operators/BuiltIn.h"
#include "Pipeline/Operators/ForEachSample.h"
#include "Pipeline/Operators/Reader/FileList.h"
#include "Pipeline/Operators/Reader/ReadingOrder.h"
#include "Pipeline/Serialization/Digest.h"

namespace keel::pipeline {
namespace {

namespace fs = std::filesystem;

std::string summaryOf(const std::vector<LabelledFile>& files) {
    Digest digest;
    for (const LabelledFile& file : files) {
        digest.addText(file.name);
        digest.addNumber(file.label);
    }
    return formatted("{} files with the digest {:016x}", files.size(), digest.value());
}

/// Does not open the file, which would wait for ever if it were a pipe.
std::int64_t sizeOfFile(const fs::path& path) {
    std::error_code error;
    const std::uintmax_t bytes = file_size(path, error);
    if (error == std::errc::not_supported) formats::fail(path, "is not a regular file");
    if (error) formats::fail(path, "cannot be read: " + error.message());
    return static_cast<std::int64_t>(bytes);
}

void readInto(const TensorView& contents, const fs::path& path) {
    const formats::File file{path};
    file.readAt(0, {contents.as<std::byte>(), contents.bytes()});
    if (const std::uint64_t now = file.size(); now != contents.bytes()) {
        formats::fail(path, formatted("changed from {} bytes to {} while it was read", contents.bytes(), now));
    }
}

class FileReader final : public BatchOperator {
public:
    explicit FileReader(const OperatorSetup& setup)
        : list_(listFiles(setup, Hidden::Skipped)),
          absoluteRoot_(list_.root.empty() ? fs::current_path() : absolute(list_.root)),
          order_(setup, list_.files.size()),
          summary_(summaryOf(list_.files)),
          maxBatchSize_(setup.maxBatchSize()) {
        if (!setup.has("files") && !setup.has("file_list")) ofFolders_ = setup.spec();
    }

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        std::vector<TensorShape> shapes(workspace.batchSize);
        forEachSample(workspace, [&](std::size_t sample, int) {
            shapes[sample] = {sizeOfFile(absoluteRoot_ / fileOf(workspace, sample).name)};
        });
        return {{DType::U8, std::move(shapes)}, {DType::I32, TensorListShape::uniform(workspace.batchSize, {1})}};
    }

    void run(const Workspace& workspace) override {
        forEachSample(workspace, [&](std::size_t sample, int) {
            const auto& [name, label] = fileOf(workspace, sample);
            readInto(workspace.outputs[0][sample], absoluteRoot_ / name);
            *static_cast<std::int32_t*>(workspace.outputs[1][sample].data) = label;
        });
    }

    std::vector<std::string> origins(const Workspace& workspace) const override {
        std::vector<std::string> paths(workspace.batchSize);
        forEachSample(workspace,
                      [&](std::size_t sample, int) { paths[sample] = list_.root / fileOf(workspace, sample).name; });
        return paths;
    }

    std::optional<ReaderInfo> readerInfo() const override { return order_.info(); }

    std::string saveState() const override { return summary_; }

    void restoreState(std::string_view state) override {
        if (state == summary_) return;
        // Release 0.1.0 listed hidden entries, and a run that began so must go on with the same files and labels. The
        // other listing is for undoing that.
        if (relist(Hidden::Listed, state) || relist(Hidden::Skipped, state)) return;
        throw std::invalid_argument(formatted("the data set's names or labels have changed: it had {}, and has {}",
                                              formats::quote(state), formats::quote(summary_)));
    }

private:
    /// Lists the class folders again, and keeps the result if it has this summary.
    bool relist(Hidden hidden, std::string_view summary) {
        if (!ofFolders_) return false;
        const OperatorSetup setup{*ofFolders_, maxBatchSize_, {}};
        FileList list = listFiles(setup, hidden);
        if (summaryOf(list.files) != summary) return false;
        order_ = {setup, list.files.size()};
        list_ = std::move(list);
        summary_ = summary;
        return true;
    }

    const LabelledFile& fileOf(const Workspace& workspace, std::size_t sample) const {
        return list_.files[order_.itemOf(workspace.firstSample + sample, workspace.seed)];
    }

    FileList list_;
    fs::path absoluteRoot_;  ///< The application may change its working directory while batches are read.
    ReadingOrder order_;
    std::string summary_;
    std::size_t maxBatchSize_;
    std::optional<OperatorSpec> ofFolders_;  ///< Nothing if the files were listed by the caller.
};

/// Reads the files whose paths are its input's samples.
class NamedFileReader final : public BatchOperator {
public:
    explicit NamedFileReader(const OperatorSetup& /*setup*/) {}

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        const TensorListView& paths = workspace.inputs[0];
        if (paths.type() != DType::U8 || paths.shape().rank() != 1) {
            throw std::invalid_argument(formatted("a path is uint8 of rank 1, found {} of rank {}",
                                                  toString(paths.type()), paths.shape().rank()));
        }
        std::vector<TensorShape> shapes(workspace.batchSize);
        forEachSample(workspace,
                      [&](std::size_t sample, int) { shapes[sample] = {sizeOfFile(pathOf(paths[sample]))}; });
        return {{DType::U8, std::move(shapes)}};
    }

    void run(const Workspace& workspace) override {
        forEachSample(workspace, [&](std::size_t sample, int) {
            readInto(workspace.outputs[0][sample], pathOf(workspace.inputs[0][sample]));
        });
    }

    std::vector<std::string> origins(const Workspace& workspace) const override {
        std::vector<std::string> paths(workspace.batchSize);
        for (std::size_t i = 0; i < paths.size(); ++i) paths[i] = pathOf(workspace.inputs[0][i]);
        return paths;
    }

private:
    /// Paths may be padded with zeros to one length.
    static std::string pathOf(const TensorView& bytes) {
        std::string path(bytes.as<char>(), bytes.as<char>() + bytes.bytes());
        path.erase(path.find_last_not_of('\0') + 1);
        if (path.empty() || path.find('\0') != std::string::npos) {
            throw std::invalid_argument("the path is empty, or has a zero byte inside it");
        }
        return path;
    }
};

}  // namespace

std::vector<OperatorType> readerOperators() {
    return {{.name = "readers__File",
             .make = makeOperator<FileReader>,
             .parameters = {{"file_root", Parameter::Text},
                            {"file_list", Parameter::Text},
                            {"files", Parameter::Texts},
                            {"labels", Parameter::Integers},
                            {"file_filters", Parameter::Texts},
                            {"dir_filters", Parameter::Texts},
                            {"case_sensitive_filter", Parameter::Flag},
                            {"num_shards", Parameter::Integer},
                            {"shard_id", Parameter::Integer},
                            {"stick_to_shard", Parameter::Flag},
                            {"pad_last_batch", Parameter::Flag},
                            {"random_shuffle", Parameter::Flag},
                            {"shuffle_after_epoch", Parameter::Flag},
                            // Hints for buffers and caches that this reader does without.
                            {"initial_fill", Parameter::Integer},
                            {"prefetch_queue_depth", Parameter::Integer},
                            {"tensor_init_bytes", Parameter::Integer},
                            {"dont_use_mmap", Parameter::Flag},
                            {"lazy_init", Parameter::Flag},
                            {"read_ahead", Parameter::Flag},
                            {"skip_cached_images", Parameter::Flag}},
             .inputs = {0, 0},
             .outputs = {2, 2},
             .backends = {Backend::Cpu}},
            {.name = "io__file__Read",
             .make = makeOperator<NamedFileReader>,
             .parameters = {{"dont_use_mmap", Parameter::Flag}, {"use_o_direct", Parameter::Flag}},  // Only hints.
             .backends = {Backend::Cpu}}};
}

}  // namespace keel::pipeline
