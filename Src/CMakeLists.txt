keel_library(keel-core Core)
target_include_directories(keel-core PUBLIC $<INSTALL_INTERFACE:${keel_include_folder}>)
target_compile_definitions(keel-core PUBLIC KEEL_HAS_CUDA=$<BOOL:${KEEL_HAS_CUDA}>)
foreach(folder IN ITEMS Common Compute Devices Formats Graph Kernels Models Operations Ranks)
    add_subdirectory(${folder})
endforeach()

keel_library(keel-pipeline Pipeline)
target_link_libraries(keel-pipeline PUBLIC keel-core)
add_subdirectory(Pipeline)

keel_library(keel-chat Chat)
target_link_libraries(keel-chat PUBLIC keel-core)
add_subdirectory(Chat)

keel_library(keel-training Training)
target_link_libraries(keel-training PUBLIC keel-core keel-chat)
add_subdirectory(Training)
add_subdirectory(FineTuning)

keel_library(keel Keel)
target_link_libraries(keel PUBLIC keel-core keel-chat keel-pipeline keel-training)
keel_sources(keel INTERFACES Keel.ixx)
keel_install_headers(keel Keel/Kernel.h)
add_subdirectory(Vision)
add_subdirectory(Check)

add_subdirectory(ByName)

foreach(target IN ITEMS keel-core keel-chat keel-pipeline keel-training keel)
    keel_precompile(${target})
    # Anywhere but in the target's own folder, this would export the sources' paths instead of the installed ones.
    # A compiled interface suits one compiler and one set of flags, so an application compiles its own.
    if(KEEL_INSTALL)
        install(TARGETS ${target} EXPORT KeelTargets ARCHIVE
            FILE_SET CXX_MODULES DESTINATION ${keel_include_folder} FILE_SET HEADERS DESTINATION ${keel_include_folder})
    endif()
endforeach()
