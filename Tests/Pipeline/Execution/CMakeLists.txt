target_sources(keel-tests PRIVATE FeedingTests.cpp GraphTests.cpp MemoryTests.cpp SchedulingTests.cpp)
if(KEEL_HAS_CUDA)
    target_sources(keel-tests PRIVATE StreamOrderTests.cpp)
endif()
