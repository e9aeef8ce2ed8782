find_program(KEEL_PROTOC protoc HINTS ${protobuf-c_DIR}/../../../bin DOC "The Protocol Buffers compiler")
find_program(KEEL_PROTOC_GEN_C protoc-gen-c HINTS ${protobuf-c_DIR}/../../../bin DOC "protobuf-c's plugin for protoc")
if(NOT KEEL_PROTOC OR NOT KEEL_PROTOC_GEN_C)
    message(FATAL_ERROR
        "Keel needs the programs protoc and protoc-gen-c, which conda-forge's protobuf-c package brings. "
        "Put them on the PATH, or set KEEL_PROTOC (now ${KEEL_PROTOC}) and KEEL_PROTOC_GEN_C (${KEEL_PROTOC_GEN_C}).")
endif()

set(folder ${CMAKE_CURRENT_BINARY_DIR})
set(generated ${folder}/Messages.pb-c.c ${folder}/Messages.pb-c.h)
add_custom_command(OUTPUT ${generated} DEPENDS Messages.proto ${KEEL_PROTOC} ${KEEL_PROTOC_GEN_C}
    COMMAND ${KEEL_PROTOC} --plugin=protoc-gen-c=${KEEL_PROTOC_GEN_C} --c_out=${folder} Messages.proto
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} VERBATIM)
# A command's outputs are known only to the targets of its own folder, which keel-pipeline is not.
add_custom_target(keel-messages DEPENDS ${generated})
add_dependencies(keel-pipeline keel-messages)

# As a system folder, it is spared our warnings.
target_include_directories(keel-pipeline SYSTEM PRIVATE $<BUILD_INTERFACE:${folder}>)
target_link_libraries(keel-pipeline PRIVATE protobuf-c::protobuf-c ZLIB::ZLIB)
