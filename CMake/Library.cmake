# How Src/ makes its libraries. Only what an application's compiler must read is installed.

include(GNUInstallDirs)
set(keel_include_folder ${CMAKE_INSTALL_INCLUDEDIR}/keel)

# keel_library(TARGET NAME) makes a static library that applications know as Keel::NAME.
function(keel_library target name)
    add_library(${target} STATIC)
    add_library(Keel::${name} ALIAS ${target})
    set_target_properties(${target} PROPERTIES EXPORT_NAME ${name} CXX_SCAN_FOR_MODULES OFF)
    target_compile_features(${target} PUBLIC cxx_std_20)
    keel_enable_warnings(${target})
endfunction()

# keel_sources(TARGET KIND FILE...) adds files of these kinds:
#   INTERFACES    Module interfaces that applications import.
#   PARTITIONS    Importable units for the target's own use.
#   MODULE_UNITS  Other files that belong to a module, or import one.
#   SOURCES       The rest, which need no scan for imports.
function(keel_sources target)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "INTERFACES;PARTITIONS;MODULE_UNITS;SOURCES")
    set(base BASE_DIRS ${PROJECT_SOURCE_DIR}/Src)
    if(arg_INTERFACES)
        target_sources(${target} PUBLIC FILE_SET CXX_MODULES ${base} FILES ${arg_INTERFACES})
    endif()
    if(arg_PARTITIONS)
        target_sources(${target} PRIVATE FILE_SET partitions TYPE CXX_MODULES ${base} FILES ${arg_PARTITIONS})
    endif()
    target_sources(${target} PRIVATE ${arg_MODULE_UNITS} ${arg_SOURCES})
    if(arg_MODULE_UNITS)
        set_property(SOURCE ${arg_MODULE_UNITS} TARGET_DIRECTORY ${target} PROPERTY CXX_SCAN_FOR_MODULES ON)
    endif()
endfunction()

# For headers that an interface or <Keel/Kernel.h> includes.
function(keel_install_headers target)
    target_sources(${target} PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR}/Src FILES ${ARGN})
endfunction()
