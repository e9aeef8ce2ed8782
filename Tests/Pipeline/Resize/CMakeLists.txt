target_sources(keel-tests PRIVATE PillowResizeTests.cpp RandomResizedCropTests.cpp ResizeTests.cpp)
