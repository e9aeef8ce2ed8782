#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Decoding.h"
#include "Support/Checks.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;
using namespace keel::test::decoding;
using namespace std::string_literals;

namespace {

std::string formatFile(const std::string& name) {
    return readFile(sourcePath("Tests/Data/Vision/Formats") / name);
}

/// A file, and what Pillow makes of it once it is upright.
struct Known {
    std::string name;
    std::string file;
    int height = 0;
    int width = 0;
    std::string onWhite;
    std::string grey;
    std::string withoutAlpha;
};

std::vector<Known> knownImages() {
    std::vector<Known> images;
    std::istringstream names{formatFile("names.txt")};
    std::istringstream pixels{formatFile("pixels.bin")};
    for (std::string name; names >> name;) {
        Known& image = images.emplace_back(name, readFile(sourcePath("Tests/Data") / name));
        image.height = pixels.get();
        image.width = pixels.get();
        for (const auto& [view, channels] :
             {std::pair{&image.onWhite, 3}, {&image.grey, 1}, {&image.withoutAlpha, 3}}) {
            view->resize(std::size_t{1} * image.height * image.width * channels);
            pixels.read(view->data(), std::ssize(*view));
        }
    }
    REQUIRE(pixels.good());
    return images;
}

HostBatch decodeOn(DeviceId device, const std::vector<std::string>& files, OperatorArguments arguments = {}) {
    if (device.type == DeviceType::Cuda) arguments["device"] = "mixed";
    return runOperator(device, "decoders__Image", {HostBatch::ofFiles(files)}, std::move(arguments)).front();
}

void checkAgainstPillow(DeviceId device, const std::vector<Known>& images, OperatorArguments arguments,
                        std::string Known::* view) {
    std::vector<std::string> files(images.size());
    std::ranges::transform(images, files.begin(), &Known::file);
    arguments["adjust_orientation"] = true;
    const HostBatch decoded = decodeOn(device, files, std::move(arguments));
    const TensorListView found = decoded.view();
    for (std::size_t i = 0; i < images.size(); ++i) {
        const Known& image = images[i];
        INFO(image.name);
        REQUIRE(found[i].shape == TensorShape{image.height, image.width, view == &Known::grey ? 1 : 3});
        CHECK(largestDifference(found[i].data, (image.*view).data(), found[i].bytes()) == 0);
    }
}

std::string replaced(std::string file, std::size_t offset, const std::string& bytes) {
    return file.replace(offset, bytes.size(), bytes);
}

}  // namespace

TEMPLATE_TEST_CASE("Every format gives Pillow's pixels", "[pipeline][decoder]", Cpu, Cuda) {
    std::vector<Known> images = knownImages();
    checkAgainstPillow(TestType::id, images, {{"as_pillow", true}}, &Known::onWhite);
    checkAgainstPillow(TestType::id, images, {{"as_pillow", true}, {"output_type", int{Gray}}}, &Known::grey);

    // A JPEG's inks are otherwise DALI's.
    std::erase_if(images, [](const Known& image) { return image.name.ends_with(".jpg"); });
    checkAgainstPillow(TestType::id, images, {}, &Known::withoutAlpha);
    for (Known& image : images) {
        std::string& pixels = image.withoutAlpha;
        for (std::size_t at = 0; at < pixels.size(); at += 3) std::swap(pixels[at], pixels[at + 2]);
    }
    checkAgainstPillow(TestType::id, images, {{"output_type", int{Bgr}}}, &Known::withoutAlpha);
}

TEST_CASE("A file keeps its own channels and its stored orientation, unless asked", "[pipeline][decoder]") {
    for (const auto& [name, channels] : {std::pair{"lossless.webp", 3},
                                         {"lossless-alpha.webp", 4},
                                         {"exif6.webp", 3},
                                         {"plain.gif", 3},
                                         {"transparent.gif", 4},
                                         {"32.bmp", 3},
                                         {"v4-alpha.bmp", 4},
                                         {"l.tif", 1},
                                         {"rgba.tif", 4},
                                         {"turned6.tif", 3}}) {
        INFO(name);
        CHECK(decodeOn(Cpu::id, {formatFile(name)}, {{"output_type", int{AnyData}}}).shape[0] ==
              TensorShape{5, 7, channels});
    }
}

TEST_CASE("A file that is cut anywhere is refused, or has lost no pixel", "[pipeline][decoder]") {
    PipelineGraph graph;
    graph.output(graph.add("decoders__Image", {graph.input("file")}, {{"as_pillow", true}}));
    Pipeline pipeline{graph, {.threads = 1, .async = false}};
    const auto decode = [&](const std::string& file) {
        pipeline.feed("file", HostBatch::ofFiles({file}).view());
        pipeline.run();
        return fetch(pipeline).front();
    };
    for (const Known& image : knownImages()) {
        const HostBatch whole = decode(image.file);
        std::vector<std::size_t> wrong;
        for (std::size_t size = 0; size < image.file.size(); ++size) {
            try {
                if (decode(image.file.substr(0, size)) != whole) wrong.push_back(size);
            } catch (const BatchError&) {  // NOLINT(bugprone-empty-catch): either will do.
            }
        }
        CAPTURE(image.name, image.file.size(), wrong);
        CHECK(wrong.empty());
    }
}

TEST_CASE("What a format's decoder cannot read is named", "[pipeline][decoder][limits]") {
    const std::string bmp = formatFile("24.bmp");
    const std::string gif = formatFile("plain.gif");
    const std::string tiff = formatFile("unspecified.tif");
    const std::size_t tiffWidth = tiff.find("\0\1\3\0\1\0\0\0"s) + 8;
    const auto tiffClaiming = [&](const std::string& side) {
        return replaced(replaced(tiff, tiffWidth, side), tiffWidth + 12, side);
    };
    const std::string webp = formatFile("animated.webp");
    const std::string overLimit = "the limit is 268435456 pixels";
    const std::vector<std::pair<std::string, std::string>> cases{
        {replaced(bmp, 18, "\xFF\xFF\xFF\x7F\0\0\0\x80"s), overLimit},
        {replaced(bmp, 18, "\0\x20\0\0\0\x20\0\0"s), "the BMP: the file ends early"},
        {replaced(bmp, 18, "\0\0\0\0"s), "the header claims 0 by 5 pixels"},
        {replaced(bmp, 30, "\4"), "compression 4 with 24 bits a pixel is not supported"},
        {replaced(gif, 6, "\xFF\xFF\xFF\xFF"), overLimit},
        {replaced(gif, gif.find(",\0\0\0\0"s) + 5, "\0\x20\0\x20"s), "cannot hold"},
        {gif.substr(0, gif.size() - 8), "the GIF: the file ends early"},
        {tiffClaiming("\xFF\xFF"), overLimit},
        {tiffClaiming("\0\x20"s), "cannot hold"},
        {replaced(tiff, tiffWidth + 48, "\10"), "its colour space, number 8, is not"},
        {formatFile("float.tiff"), "floating-point samples of 32 bits are not supported"},
        {replaced(formatFile("strips.tif"), 8, std::string(20, '\xFF')), "cannot decode the TIFF"},
        {replaced(webp, 24, "\xFF\x7F\0\xFF\x7F\0"s), overLimit},
        {formatFile("lossy.webp").substr(0, 100), "the WebP: the file ends early"}};
    for (const auto& [file, words] : cases) {
        CAPTURE(words);
        CHECK_REFUSED(decodeOn(Cpu::id, {file}), BatchError, words);
    }
}
