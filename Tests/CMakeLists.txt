find_package(Catch2 3 REQUIRED)
find_package(ZLIB REQUIRED)
include(Catch)

add_executable(keel-tests
    Compute/ContextTests.cpp
    Compute/ScratchpadTests.cpp
    Compute/ScratchPoolTests.cpp
    Graph/EmbeddingTests.cpp
    Graph/GradientTests.cpp
    Graph/LoadingTests.cpp
    Graph/NetworkTests.cpp
    Graph/ParameterTests.cpp
    Graph/PlanTests.cpp
    Graph/QuantizationTests.cpp
    Graph/ViewTests.cpp
    Models/AdapterTests.cpp
    Models/CheckpointTests.cpp
    Models/EncoderTests.cpp
    Models/FamilyTests.cpp
    Models/GeneratorTests.cpp
    Models/ModelConfigTests.cpp
    Models/PrefixTests.cpp
    Models/SaveQuantizedTests.cpp
    Models/SchedulerTests.cpp
    Models/SpeculationTests.cpp
    Models/SplitGeneratorTests.cpp
    Models/SplitDecoderTests.cpp
    Models/SplitReadingTests.cpp
    Models/StateTests.cpp
    Models/SteeringTests.cpp
    Models/StoredQuantizationTests.cpp
    Models/TextFamilyTests.cpp
    Models/WindowTests.cpp
    Operations/Arrays.cpp
    Operations/AttentionCacheTests.cpp
    Operations/AttentionGradientTests.cpp
    Operations/AttentionTests.cpp
    Operations/BidirectionalTests.cpp
    Operations/ConvolutionGradientTests.cpp
    Operations/ConvolutionTests.cpp
    Operations/DeltaNetTests.cpp
    Operations/EveryOperationTests.cpp
    Operations/ExpertsTests.cpp
    Operations/GeneralGradientTests.cpp
    Operations/GeneralOperationTests.cpp
    Operations/GradientTrial.cpp
    Operations/IntegerLinearTests.cpp Operations/WeightFormatTests.cpp
    Operations/LinearGradientTests.cpp
    Operations/LossTests.cpp
    Operations/OperatorTests.cpp
    Operations/Reference.cpp
    Operations/RowGradientTests.cpp
    Operations/RowOperatorTests.cpp
    Operations/SamplingTests.cpp
    Operations/ServingAttentionTests.cpp
    Operations/SplitLayerTests.cpp
    Operations/Trial.cpp
    Support/Faults.cpp
    Support/Files.cpp
    Support/Sweep.cpp
    Support/Test.cpp
    Trust/ExtremeValueTests.cpp
    Trust/LimitTests.cpp
    Trust/OverlapTests.cpp
    Trust/ScalingTests.cpp
    Trust/SoakTests.cpp
    Trust/SweepTests.cpp)
target_sources(keel-tests PRIVATE FILE_SET CXX_MODULES FILES Operations/GradientTrial.ixx Operations/Trial.ixx
    Support/HeldContext.ixx Support/Sweep.ixx Support/Test.ixx)
target_include_directories(keel-tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(keel-tests PRIVATE KEEL_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(keel-tests PRIVATE Keel::Keel Catch2::Catch2WithMain ZLIB::ZLIB)
keel_enable_warnings(keel-tests)

# Sends the calls to these functions through the wrappers of the tests.
function(keel_wrap)
    list(TRANSFORM ARGN PREPEND LINKER:--wrap=)
    target_link_options(keel-tests PRIVATE ${ARGN})
endfunction()
keel_wrap(open read pread fsync _Znwm _ZnwmSt11align_val_tRKSt9nothrow_t _ZdlPvSt11align_val_t
    _ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE)

find_package(Python3 3.11 QUIET COMPONENTS Interpreter)
if(NOT Python3_FOUND)
    message(STATUS "Found no Python, so keel chat, keel serve and sampled answers go untested")
endif()

# keel_python_test(NAME PACKAGES ARGUMENT...) runs Python, and is skipped unless it can import those packages.
function(keel_python_test name packages)
    if(NOT Python3_FOUND)
        return()
    endif()
    add_test(NAME ${name} COMMAND sh -c "\"$0\" -c 'import ${packages}' || exit 77; exec \"$0\" \"$@\""
        ${Python3_EXECUTABLE} -B ${ARGN})
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
    if(KEEL_BUILD_PROGRAMS)
        set_tests_properties(${name} PROPERTIES ENVIRONMENT KEEL_PROGRAM=$<TARGET_FILE:keel-cli>)
    endif()
endfunction()
set(pytest -m pytest -q -p no:cacheprovider)

add_subdirectory(Chat)
add_subdirectory(FineTuning)
add_subdirectory(Formats)
add_subdirectory(Fuzz)
add_subdirectory(Devices/Cpu)
add_subdirectory(Pipeline)
add_subdirectory(Ranks)
add_subdirectory(Training)
add_subdirectory(Vision)

if(KEEL_BUILD_PYTHON)
    add_subdirectory(Python)
endif()

if(KEEL_BUILD_PROGRAMS)
    add_subdirectory(CApi)
    keel_python_test(keel-cli-chat pytest ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}/Cli/test_chat.py)
    add_subdirectory(Server)
    target_sources(keel-tests PRIVATE
        Cli/CommandTests.cpp Cli/FolderAndTextTests.cpp Cli/LineTests.cpp Cli/TerminalTests.cpp Cli/TextEncoderTests.cpp
        Cli/TrainTests.cpp Models/OwnFamilyTests.cpp Models/QuantizeCommandTests.cpp
        Pipeline/HistogramTests.cpp Support/Programs.cpp)
    target_link_libraries(keel-tests PRIVATE histogram opt-family)
    add_dependencies(keel-tests keel-cli)
endif()

if(KEEL_HAS_CUDA)
    target_sources(keel-tests PRIVATE Devices/Cuda/CudaContextTests.cpp Devices/Cuda/OverlapTests.cpp
        Devices/Cuda/StreamTests.cpp Operations/DenseLinearTests.cpp Operations/LibraryTests.cpp
        Operations/GatedLinearTests.cpp Operations/OneRowLinearTests.cpp Operations/SwappedLinearTests.cpp
        Operations/PrefillKernelTests.cpp Support/OtherCard.cpp)
    add_library(keel-test-probes STATIC Devices/Cuda/Probes.cu)
    target_link_libraries(keel-tests PRIVATE keel-test-probes)
    keel_wrap(cudaGetDeviceProperties cudaGetDeviceProperties_v2 cudaDeviceGetAttribute cudaFuncGetAttributes
        cudaFuncSetAttribute)
    # Lets a test count allocations at the CUDA runtime itself, and pretend that there is a second GPU.
    keel_wrap(cudaMalloc cudaFree cudaHostAlloc cudaFreeHost cudaGetDevice cudaSetDevice cudaEventRecord cudaLaunchKernelExC)
    target_sources(keel-tests PRIVATE Support/CudaFaults.cpp)
    keel_wrap(cudaStreamCreateWithFlags cudaStreamDestroy cudaEventCreateWithFlags cudaEventDestroy cudaGraphInstantiate
        cudaGraphExecDestroy cublasLtCreate cublasLtDestroy curandCreateGenerator curandDestroyGenerator
        cublasLtMatmulDescCreate cublasLtMatmulDescDestroy cublasLtMatrixLayoutCreate cublasLtMatrixLayoutDestroy
        cublasLtMatmulPreferenceCreate cublasLtMatmulPreferenceDestroy cudaGetDriverEntryPointByVersion
        cudaStreamBeginCapture cudaStreamEndCapture cudaGraphDestroy _ZNK4keel14ToolkitLibrary4findEPKc)
    add_executable(keel-test-exit Devices/Cuda/HeldAtExit.cpp)
    target_link_libraries(keel-test-exit PRIVATE Keel::Keel)
    add_dependencies(keel-tests keel-test-exit)
    if(KEEL_BUILD_PROGRAMS)
        target_sources(keel-tests PRIVATE Devices/Cuda/GreenContextTests.cpp Devices/Cuda/ProcessTests.cpp)
    endif()

    if(KEEL_BUILD_PROGRAMS)
        add_test(NAME keel-loads-the-toolkit-late COMMAND ${CMAKE_READELF} --dynamic $<TARGET_FILE:keel-cli>)
        set_tests_properties(keel-loads-the-toolkit-late PROPERTIES
            PASS_REGULAR_EXPRESSION "libcudart" FAIL_REGULAR_EXPRESSION "\\[lib(cublas|curand)")
    endif()

    # These calls have no stream, so they would race a non-blocking one or wait for the application's work.
    add_test(NAME keel-names-its-streams
        COMMAND ${CMAKE_NM} --undefined-only $<TARGET_FILE:keel-core> $<TARGET_FILE:keel-pipeline> $<TARGET_FILE:keel>)
    set_tests_properties(keel-names-its-streams PROPERTIES PASS_REGULAR_EXPRESSION " cudaMemcpyAsync\n"
        FAIL_REGULAR_EXPRESSION " cuda(DeviceSynchronize|Mem(cpy|set)(2D|3D|Peer|ToSymbol|FromSymbol)?)\n")
endif()

# Tests spend their time in the library. As the target's option, this would compile every interface a second time.
get_target_property(sources keel-tests SOURCES)
set_property(SOURCE ${sources} APPEND PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)

if(KEEL_TEST_TAG)
    list(FILTER sources INCLUDE REGEX "Tests\\.cpp$")
    foreach(source IN LISTS sources)
        file(STRINGS ${source} uses REGEX "\\[${KEEL_TEST_TAG}\\]" LIMIT_COUNT 1)
        if(NOT uses)
            set_source_files_properties(${source} PROPERTIES HEADER_FILE_ONLY ON)
        endif()
    endforeach()
endif()

keel_precompile(keel-tests catch2/catch_template_test_macros.hpp catch2/generators/catch_generators.hpp
    catch2/matchers/catch_matchers_exception.hpp catch2/matchers/catch_matchers_string.hpp nlohmann/json.hpp)
catch_discover_tests(keel-tests DISCOVERY_MODE PRE_TEST)
