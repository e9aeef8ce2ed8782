target_sources(keel-tests PRIVATE
    CheckpointTests.cpp ConvolutionalTests.cpp DataParallelTests.cpp OptimizerTests.cpp SweepTests.cpp TrainerTests.cpp)

if(KEEL_BUILD_PROGRAMS)
    target_sources(keel-tests PRIVATE ImageFolderTests.cpp)
    add_dependencies(keel-tests sample-train-images)
endif()
