keel_library(keel-server Server)
keel_sources(keel-server
    MODULE_UNITS Decoder.cpp Encoder.cpp EncoderShapes.cpp Images.cpp Shapes.cpp Tokens.cpp
    SOURCES Api.cpp Fields.cpp Guard.cpp JsonText.cpp Line.cpp Metrics.cpp
        Http/Call.cpp Http/Connection.cpp Http/HttpServer.cpp Http/Protocol.cpp Http/Socket.cpp)
# The header alone. Its CMake target would link OpenSSL and zstd, and the server speaks neither.
target_include_directories(keel-server SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})
target_link_libraries(keel-server PUBLIC Keel::Keel nlohmann_json::nlohmann_json PRIVATE simdutf::simdutf Threads::Threads)
keel_precompile(keel-server)
