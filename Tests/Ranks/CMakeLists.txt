target_sources(keel-tests PRIVATE EveryCollective.cpp ThreadRankTests.cpp)
target_sources(keel-tests PRIVATE FILE_SET CXX_MODULES BASE_DIRS ${PROJECT_SOURCE_DIR}/Tests FILES EveryCollective.ixx)

if(KEEL_BUILD_PROGRAMS)
    target_sources(keel-tests PRIVATE LaunchedRankTests.cpp)
endif()
