target_sources(keel-tests PRIVATE RandomResizedCropTests.cpp ResizeTests.cpp)
