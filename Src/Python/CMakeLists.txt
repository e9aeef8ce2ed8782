# Makes the package in python/keel/ of the build folder, with links to the Python sources.

if(NOT SKBUILD)
    set(Python_FIND_VIRTUALENV STANDARD)  # The toolchain's comes ahead of whichever happens to be active.
endif()
find_package(Python 3.11 COMPONENTS Interpreter Development.Module GLOBAL)
if(Python_FOUND)
    execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
        OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    find_package(nanobind 2.12 CONFIG QUIET)
endif()
if(NOT nanobind_FOUND)
    message(FATAL_ERROR "The Python package needs Python 3.11 or later with its headers, and nanobind 2.12 or later. "
        "Install them, or set KEEL_BUILD_PYTHON=OFF.")
endif()

# nanobind_add_module would add compiler options, for which all of Keel's interfaces would be compiled a second time.
nanobind_build_library(nanobind-static AS_SYSINCLUDE)
set_target_properties(nanobind-static PROPERTIES CXX_SCAN_FOR_MODULES OFF)

set(package ${PROJECT_BINARY_DIR}/python/keel)
add_library(keel-python MODULE)
set_target_properties(keel-python PROPERTIES OUTPUT_NAME _keel LIBRARY_OUTPUT_DIRECTORY ${package}
    CXX_SCAN_FOR_MODULES OFF LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/Exports.map)
nanobind_extension(keel-python)
keel_sources(keel-python
    MODULE_UNITS
        Batches.cpp Encoders.cpp FineTuning.cpp Models.cpp Module.cpp Networks.cpp Pipelines.cpp Text.cpp Trainers.cpp
    SOURCES Interpreter.cpp MaskRelay.cpp)
target_include_directories(keel-python SYSTEM PRIVATE ${Python_INCLUDE_DIRS} ${NB_DIR}/include)
target_compile_definitions(keel-python PRIVATE KEEL_VERSION="${PROJECT_VERSION}" NB_DOMAIN=keel)
target_link_libraries(keel-python PRIVATE Keel::Keel keel-by-name dlpack::dlpack $<LINK_ONLY:nanobind-static>)
# NumPy may have loaded the system's older C++ runtime already, so the extension has a private one.
target_link_options(keel-python PRIVATE
    -static-libstdc++ LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/Exports.map)
keel_enable_warnings(keel-python)
# nanobind's types are hidden, and GCC warns of each class that has one as a member.
target_compile_options(keel-python PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-attributes>)
keel_precompile(keel-python nanobind/nanobind.h)

file(MAKE_DIRECTORY ${package})
foreach(source IN ITEMS __init__.py _arrays.py _encoders.py _errors.py _fine_tuning.py _keel.pyi _language.py
        _masks.py _models.py _networks.py _pipelines.py _ranks.py _replies.py _tokenizer.py _training.py py.typed)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/keel/${source} ${package}/${source} SYMBOLIC)
endforeach()

if(SKBUILD)
    include(Wheel.cmake)
endif()
