add_executable(keel-cli
    Arguments.cpp Chat.cpp Commands.cpp Decoders.cpp EncoderRun.cpp Examples.cpp Footprint.cpp Images.cpp Lines.cpp
    Families.cpp Launch.cpp Main.cpp Options.cpp Output.cpp Quantize.cpp Queries.cpp Results.cpp Running.cpp Serve.cpp Terminal.cpp Train.cpp
    TrainOptions.cpp)
set_target_properties(keel-cli PROPERTIES OUTPUT_NAME keel)
target_compile_definitions(keel-cli PRIVATE KEEL_VERSION="${PROJECT_VERSION}")
target_link_libraries(keel-cli PRIVATE
    Keel::Keel keel-server CLI11::CLI11 EditLine::EditLine nlohmann_json::nlohmann_json utf8proc::utf8proc)
keel_enable_warnings(keel-cli)
keel_precompile(keel-cli nlohmann/json.hpp)
