# Finds the libraries that Keel is built from, and names all the missing ones at once.

list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})
set(keel_missing "")
set(keel_missing_packages "")

# keel_find(DESCRIPTION CONDA_PACKAGE FIND_PACKAGE_ARGUMENT...)
macro(keel_find description package name)
    find_package(${name} ${ARGN} QUIET)
    if(NOT ${name}_FOUND)
        string(APPEND keel_missing "  ${description}\n")
        string(APPEND keel_missing_packages " ${package}")
    endif()
endmacro()

find_package(Threads REQUIRED)
keel_find("Highway 1.4 or later" libhwy hwy 1.4)
keel_find("PCRE2 10.40 or later" pcre2 PCRE2 10.40 COMPONENTS 8BIT)
keel_find("simdutf" simdutf simdutf)
keel_find("utf8proc" libutf8proc utf8proc)
keel_find("nlohmann/json 3.11 or later" nlohmann_json nlohmann_json 3.11)
keel_find("DLPack 1.0 or later" dlpack dlpack)  # Its CMake package says 0.6, whatever the release.
keel_find("libjpeg-turbo 3 or later" libjpeg-turbo libjpeg-turbo 3)
keel_find("libpng 1.6 or later, and zlib" "libpng zlib" PNG 1.6)
keel_find("libwebp 1.2 or later" libwebp-base WebP 1.2)
keel_find("libtiff 4.5 or later" libtiff TIFF 4.5)
keel_find("giflib 5.2 or later" giflib GIF 5.2)
keel_find("protobuf-c 1.5 or later, with protoc" protobuf-c protobuf-c 1.5)
if(KEEL_BUILD_PROGRAMS)
    keel_find("CLI11 2.7 or later (or set KEEL_BUILD_PROGRAMS=OFF)" cli11 CLI11 2.7)
    keel_find("libedit (or set KEEL_BUILD_PROGRAMS=OFF)" libedit EditLine)
    keel_find("cpp-httplib 0.43 (or set KEEL_BUILD_PROGRAMS=OFF)" cpp-httplib httplib 0.43)
endif()
if(KEEL_BUILD_TESTS)
    keel_find("Catch2 3 (or set KEEL_BUILD_TESTS=OFF)" catch2 Catch2 3)
endif()

if(keel_missing)
    message(FATAL_ERROR
        "Keel needs these libraries, with their CMake package files:\n${keel_missing}"
        "Install them and add their prefix to CMAKE_PREFIX_PATH. For example:\n"
        "  micromamba create --prefix PREFIX --channel conda-forge${keel_missing_packages}\n")
endif()
