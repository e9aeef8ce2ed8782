keel_sources(keel-pipeline
    INTERFACES Keel.Pipeline.ixx NetworkStage.ixx Pipeline.ixx Serialization.ixx
    PARTITIONS
        Execution/Executor.ixx Execution/Input.ixx Execution/Iteration.ixx Execution/Resources.ixx Execution/Stage.ixx
        Execution/Storage.ixx Execution/BranchMemory.ixx
    MODULE_UNITS
        Failures.cpp Pipeline.cpp RunBatch.cpp Execution/Executor.cpp Execution/Input.cpp Execution/Outputs.cpp
        Execution/Reports.cpp Execution/Resources.cpp Execution/Stage.cpp Execution/Storage.cpp
        Extensions/NetworkStage.cpp Extensions/Plugin.cpp Serialization/Parse.cpp Serialization/Serialize.cpp
        Operators/Reader/FileList.cpp Execution/BranchMemory.cpp
    SOURCES
        Execution/Batch.cpp Kernels/Augment/Equalize.cpp Kernels/Augment/Filter.cpp Kernels/Reduce/Reduce.cpp
        Operators/Arithmetic/Reduce.cpp Operators/Augment/Augment.cpp Operators/Augment/Filter.cpp
        Operators/Augment/Tables.cpp Operators/Augment/Tone.cpp Operators/Augment/Transforms.cpp
        Operators/Conditional/Conditional.cpp Operators/Shape/Join.cpp Operators/Shape/Reshape.cpp
        Operators/Shape/Shape.cpp Operators/Shape/Subscript.cpp Operators/ViewOperator.cpp
        Argument.cpp Limits.cpp OperatorType.cpp PipelineGraph.cpp Schema.cpp Codecs/Bmp.cpp Codecs/Gif.cpp
        Codecs/Image.cpp Codecs/Jpeg.cpp Codecs/Pixels.cpp Codecs/Png.cpp Codecs/SurplusCodes.cpp Codecs/Tiff.cpp
        Codecs/TiffFile.cpp Codecs/Webp.cpp Execution/Program.cpp Execution/Streams.cpp Operators/Axes.cpp
        Serialization/Checkpoint.cpp Serialization/Fingerprint.cpp Serialization/Messages.cpp
        Kernels/Arithmetic/ChainCpu.cpp Kernels/Arithmetic/ChainPlan.cpp Kernels/Normalize/Normalize.cpp
        Kernels/Normalize/Statistics.cpp Kernels/Normalize/StatisticsCpu.cpp Kernels/Random/Random.cpp
        Kernels/Rearrange/ImagesCpu.cpp Kernels/Rearrange/Parts.cpp Kernels/Rearrange/RearrangeCpu.cpp
        Kernels/Rearrange/Window.cpp Kernels/Resize/ResampleCpu.cpp Operators/Arithmetic/Arithmetic.cpp
        Operators/Arithmetic/Expression.cpp Operators/Arithmetic/Normalize.cpp Operators/Arithmetic/Promotion.cpp
        Operators/Decoder/Decoder.cpp Operators/Decoder/ImageDecoder.cpp Operators/Decoder/Orientation.cpp
        Operators/Decoder/FinishedDecoder.cpp Operators/Random/Random.cpp Operators/Reader/Folder.cpp
        Operators/Reader/Reader.cpp Operators/Reader/ReadingOrder.cpp Operators/Rearrange/Cast.cpp
        Operators/Rearrange/Constant.cpp Operators/Rearrange/Crop.cpp Operators/Rearrange/CropArguments.cpp
        Operators/Rearrange/Flip.cpp Operators/Rearrange/Pad.cpp Operators/Rearrange/Rearrange.cpp
        Operators/Rearrange/Transpose.cpp Operators/Rearrange/WindowOperator.cpp Operators/Resize/AxisMapping.cpp
        Operators/Resize/PillowResize.cpp Operators/Resize/RandomResizedCrop.cpp Operators/Resize/Resampler.cpp
        Kernels/Colour/ConversionCpu.cpp Kernels/Warp/WarpCpu.cpp Operators/ColourSpace.cpp Operators/RandomCrop.cpp
        Operators/Decoder/PeekImageShape.cpp Operators/Rearrange/Paste.cpp Operators/Rearrange/Slice.cpp
        Operators/Rearrange/SliceArguments.cpp Operators/Resize/ResizeArguments.cpp Operators/Warp/Rotate.cpp
        Operators/Warp/WarpAffine.cpp Operators/Warp/Warper.cpp
        Operators/Resize/Resize.cpp)
keel_install_headers(keel-pipeline Argument.h BatchOperator.h OperatorType.h PipelineGraph.h Plugin.h)
target_link_libraries(keel-pipeline PRIVATE
    GIF::GIF hwy::hwy libjpeg-turbo::jpeg PNG::PNG TIFF::TIFF WebP::webp WebP::webpdemux Threads::Threads
    ${CMAKE_DL_LIBS})
add_subdirectory(Serialization)

if(KEEL_HAS_CUDA)
    keel_sources(keel-pipeline
        SOURCES
            Kernels/Arithmetic/Chain.cu Kernels/Arithmetic/PackedChain.cu Kernels/Normalize/Statistics.cu
            Kernels/Random/Random.cu Kernels/Rearrange/Images.cu Kernels/Rearrange/Rearrange.cu
            Kernels/Rearrange/Tiles.cu Kernels/Resize/Resample.cu Kernels/Augment/Equalize.cu Kernels/Batch/Jobs.cu Kernels/Colour/Conversion.cu Kernels/Warp/Warp.cu
            Codecs/BaselineJpeg.cpp Kernels/Colour/Colour.cu Kernels/Jpeg/Locate.cu Kernels/Jpeg/Reconstruct.cu
            Operators/Decoder/JpegScans.cpp Operators/Decoder/MixedDecoder.cpp)
endif()
