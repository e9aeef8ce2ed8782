include(GNUInstallDirs)

# The installed libraries find their dependencies where the installed program does.
set(rpath $ORIGIN/keel)
if(KEEL_HAS_CUDA)
    cmake_path(GET CUDA_cublasLt_LIBRARY PARENT_PATH cublas_folder)
    list(APPEND rpath ${cublas_folder} ${CUDAToolkit_LIBRARY_DIR})
endif()

add_library(keel-marshal OBJECT Marshal.cpp)
target_link_libraries(keel-marshal PRIVATE Keel::Keel)
keel_enable_warnings(keel-marshal)

# keel_c_library(NAME FOLDER HEADER_DESTINATION SOURCE...) makes Keel::NAME, a shared library with its own copy of Keel.
# The folder has its headers in include/, and names the only symbols that it exports in Exports.map.
function(keel_c_library name folder header_destination)
    string(TOLOWER ${name} lower)
    set(target keel-${lower})
    cmake_path(ABSOLUTE_PATH folder NORMALIZE)
    add_library(${target} SHARED ${ARGN})
    add_library(Keel::${name} ALIAS ${target})
    target_include_directories(${target} PUBLIC
        $<BUILD_INTERFACE:${folder}/include> $<INSTALL_INTERFACE:${header_destination}>)
    target_link_libraries(${target} PRIVATE Keel::Keel keel-marshal ${CMAKE_DL_LIBS})
    # With a C++ runtime of its own, it suits programs from any compiler. Exporting __cxa_get_globals gives all the
    # runtimes in a process one record of exceptions in flight, so that one can catch what another throws.
    target_link_options(${target} PRIVATE -static-libstdc++ LINKER:--version-script=${folder}/Exports.map)
    # A linker with a sysroot does not follow the library's own paths to its dependencies, so they are checked here.
    target_link_options(${target} PRIVATE LINKER:--no-undefined INTERFACE LINKER:--allow-shlib-undefined)
    keel_enable_warnings(${target})
    keel_precompile(${target})
    # The SONAME changes only if a program that is already built would break. Building with the installed path keeps
    # CMake from padding it with empty entries, which would load libraries from the working directory.
    set_target_properties(${target} PROPERTIES
        OUTPUT_NAME keel_${lower} EXPORT_NAME ${name} SOVERSION 1 LINK_DEPENDS ${folder}/Exports.map
        INSTALL_RPATH "${rpath}" INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
    if(NOT KEEL_INSTALL)
        return()
    endif()

    install(TARGETS ${target} EXPORT KeelCTargets)
    install(DIRECTORY ${folder}/include/ DESTINATION ${header_destination})
    list(JOIN rpath : installed_rpath)
    install(CODE "
        set(library \"${CMAKE_INSTALL_LIBDIR}/$<TARGET_FILE_NAME:${target}>\")
        cmake_path(ABSOLUTE_PATH library BASE_DIRECTORY \"\${CMAKE_INSTALL_PREFIX}/\")
        file(RPATH_SET FILE \"\$ENV{DESTDIR}\${library}\" NEW_RPATH [[${installed_rpath}]])
        list(APPEND built_libraries \"$<TARGET_FILE:${target}>\")")
endfunction()

keel_c_library(C . ${CMAKE_INSTALL_INCLUDEDIR}
    Boundary.cpp Encoders.cpp FineTuning.cpp Graphs.cpp Models.cpp Networks.cpp Pipelines.cpp Ranks.cpp Services.cpp Trainers.cpp)
target_link_libraries(keel-c PRIVATE keel-by-name)
target_compile_definitions(keel-c PRIVATE KEEL_VERSION="${PROJECT_VERSION}")

# In a folder of their own, these headers cannot displace DALI's.
keel_c_library(Dali Dali ${CMAKE_INSTALL_INCLUDEDIR}/keel-dali
    Dali/Lifetime.cpp Dali/Process.cpp Dali/Queries.cpp Dali/Reports.cpp Dali/Running.cpp Dali/Session.cpp
    Dali/TracedPipeline.cpp Dali/Newer/Checkpoints.cpp Dali/Newer/Outputs.cpp Dali/Newer/Pipelines.cpp
    Dali/Newer/Placement.cpp Dali/Newer/Results.cpp Dali/Newer/Samples.cpp Dali/Newer/Tensors.cpp)

# A package of their own, which asks for no C++ modules and none of Keel's dependencies.
if(KEEL_INSTALL)
    install(EXPORT KeelCTargets NAMESPACE Keel:: DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/KeelC FILE KeelCConfig.cmake)
endif()

add_subdirectory(${PROJECT_SOURCE_DIR}/Samples/C ${PROJECT_BINARY_DIR}/Samples/C)
