set(formats ../../../Formats/Image)
set(kernels ../../../Kernels)

target_link_libraries(keel PRIVATE libjpeg-turbo::jpeg PNG::PNG)
target_compile_definitions(keel PRIVATE KEEL_HAS_NVJPEG=$<BOOL:${KEEL_HAS_NVJPEG}>)
keel_sources(
    SOURCES Decoder.cpp ImageDecoder.cpp Orientation.cpp UprightDecoder.cpp
            ${formats}/Image.cpp ${formats}/Jpeg.cpp ${formats}/Png.cpp)

if(KEEL_HAS_NVJPEG)
    target_link_libraries(keel PRIVATE ${CMAKE_DL_LIBS})
    target_include_directories(keel SYSTEM PRIVATE $<BUILD_INTERFACE:${KEEL_NVJPEG_INCLUDE}>)
    set_source_files_properties(NvjpegLibrary.cpp TARGET_DIRECTORY keel
        PROPERTIES COMPILE_DEFINITIONS KEEL_NVJPEG_FOLDER="${KEEL_NVJPEG_FOLDER}")
    keel_sources(
        CUDA MixedDecoder.cpp NvjpegDecoder.cpp NvjpegLibrary.cpp SoundJpegs.cpp ${formats}/BaselineJpeg.cpp
             ${kernels}/Colour/Colour.cu ${kernels}/Huffman/Huffman.cu)
endif()
