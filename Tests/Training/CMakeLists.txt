target_sources(keel-tests PRIVATE CheckpointTests.cpp ConvolutionalTests.cpp OptimizerTests.cpp SweepTests.cpp TrainerTests.cpp)
target_link_libraries(keel-tests PRIVATE Keel::Training)

if(KEEL_BUILD_PROGRAMS)
    target_sources(keel-tests PRIVATE ImageFolderTests.cpp)
    add_dependencies(keel-tests sample-train-images)
endif()
