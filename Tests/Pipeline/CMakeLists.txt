target_sources(keel-tests PRIVATE Batches.cpp)
target_sources(keel-tests PRIVATE FILE_SET CXX_MODULES BASE_DIRS ${PROJECT_SOURCE_DIR}/Tests FILES Batches.ixx)

add_subdirectory(Arithmetic)
add_subdirectory(Decoder)
add_subdirectory(Extensions)
add_subdirectory(Reader)
add_subdirectory(Rearrange)
add_subdirectory(Resize)
