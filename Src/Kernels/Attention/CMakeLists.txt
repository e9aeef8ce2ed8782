if(KEEL_HAS_CUDA)
    # Warpgroup products exist only in sm_90a, which no other card runs, and CMake chooses architectures by target.
    add_library(keel-hopper OBJECT HopperPrefill.cu)
    set_target_properties(keel-hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
    target_include_directories(keel-hopper PRIVATE ${PROJECT_SOURCE_DIR}/Src)
    keel_enable_warnings(keel-hopper)
    target_sources(keel PRIVATE $<TARGET_OBJECTS:keel-hopper>)
endif()
