keel_sources(MODULES Devices.ixx SOURCES Devices.cpp)
if(KEEL_HAS_CUDA)
    add_subdirectory(Cuda)
endif()
