# xgrammar, which turns a grammar into token masks. Nobody packages its C++ library, so it is compiled from its source
# release, into objects that become part of keel-chat. To build offline, unpack that archive and name the folder in
# FETCHCONTENT_SOURCE_DIR_XGRAMMAR.

include(FetchContent)

# conda's CMake has a list of certificates of its own, which lacks any that this system has added.
if(NOT CMAKE_TLS_CAINFO AND NOT DEFINED ENV{SSL_CERT_FILE} AND EXISTS /etc/ssl/certs/ca-certificates.crt)
    set(CMAKE_TLS_CAINFO /etc/ssl/certs/ca-certificates.crt)
endif()

FetchContent_Declare(xgrammar
    URL https://files.pythonhosted.org/packages/3a/2f/5bf8e8fa6619cff534932f79b0abc81a417d354bc5093252c1a6081d0a93/xgrammar-0.2.9.tar.gz
    URL_HASH SHA256=87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90
    DOWNLOAD_EXTRACT_TIMESTAMP ON
    SOURCE_SUBDIR none)  # Its own CMakeLists.txt would build everything, with flags of its choosing.
FetchContent_MakeAvailable(xgrammar)

# Keel writes the grammars itself, so the converters from JSON Schema, Lark and the like are left out.
block()
    set(sources compiled_grammar earley_parser fsm fsm_builder grammar grammar_builder grammar_compiler grammar_functor
        grammar_matcher grammar_parser grammar_printer suffix_automata support/recursion_guard testing tokenizer_info)
    list(TRANSFORM sources REPLACE ".+" ${xgrammar_SOURCE_DIR}/cpp/\\0.cc)
    add_library(keel-xgrammar OBJECT ${sources} ${PROJECT_SOURCE_DIR}/Src/Chat/Grammar/XGrammarHooks.cpp)
endblock()
target_include_directories(keel-xgrammar SYSTEM PRIVATE ${xgrammar_SOURCE_DIR}/include ${xgrammar_SOURCE_DIR}/cpp
    ${xgrammar_SOURCE_DIR}/3rdparty/picojson ${xgrammar_SOURCE_DIR}/3rdparty/dlpack/include)
target_compile_definitions(keel-xgrammar PRIVATE XGRAMMAR_LOG_CUSTOMIZE=1 XGRAMMAR_ENABLE_CPPTRACE=0)
target_compile_options(keel-xgrammar PRIVATE -w)
set_target_properties(keel-xgrammar PROPERTIES CXX_STANDARD 17 CXX_SCAN_FOR_MODULES OFF CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON EXCLUDE_FROM_ALL ON)

# These files never change, and unlike Keel's own they import no module, so ccache can keep them.
find_program(KEEL_CCACHE ccache)
if(KEEL_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
    set_target_properties(keel-xgrammar PROPERTIES CXX_COMPILER_LAUNCHER ${KEEL_CCACHE})
endif()

# keel_uses_xgrammar(TARGET FILE) puts the objects in a library, whose FILE alone may include their headers.
function(keel_uses_xgrammar target file)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:keel-xgrammar>)
    set_property(SOURCE ${file} TARGET_DIRECTORY ${target} APPEND PROPERTY COMPILE_OPTIONS
        -isystem${xgrammar_SOURCE_DIR}/include -isystem${xgrammar_SOURCE_DIR}/3rdparty/dlpack/include)
endfunction()
