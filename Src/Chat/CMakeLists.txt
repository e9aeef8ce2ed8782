keel_sources(keel-chat
    INTERFACES ChatTemplate.ixx Conversation.ixx Grammar.ixx Keel.Chat.ixx PromptEncoder.ixx Query.ixx Reply.ixx Service.ixx)
target_link_libraries(keel-chat PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

# Templates
keel_sources(keel-chat
    MODULE_UNITS ChatTemplate.cpp Conversation.cpp
    SOURCES
        Jinja/Access.cpp Jinja/Arguments.cpp Jinja/Budget.cpp Jinja/Characters.cpp Jinja/CollectionFilters.cpp
        Jinja/Evaluation.cpp Jinja/ExpressionParser.cpp Jinja/Formatting.cpp Jinja/Globals.cpp Jinja/Interpreter.cpp
        Jinja/JsonReader.cpp Jinja/JsonWriter.cpp Jinja/Lexer.cpp Jinja/Library.cpp Jinja/Literals.cpp Jinja/Loop.cpp
        Jinja/Methods.cpp Jinja/NumberFilters.cpp Jinja/Operators.cpp Jinja/Parser.cpp Jinja/Printing.cpp
        Jinja/StringMethods.cpp Jinja/Strings.cpp Jinja/Template.cpp Jinja/Tests.cpp Jinja/Text.cpp
        Jinja/TextFilters.cpp Jinja/TokenStream.cpp Jinja/Value.cpp Template/Dialect.cpp Template/Messages.cpp
        Template/TemplateFiles.cpp)
target_link_libraries(keel-chat PRIVATE utf8proc::utf8proc)

# Structured output and tool calls
keel_sources(keel-chat
    PARTITIONS Replies/ReplyPlanner.ixx
    MODULE_UNITS Replies/ReplyPlanner.cpp
    SOURCES
        Grammar/Ebnf.cpp Grammar/MaskCompiler.cpp Grammar/Numbers.cpp Grammar/Regex.cpp Grammar/RegexCost.cpp
        Grammar/RegexParser.cpp Grammar/Schema.cpp Grammar/SchemaGrammar.cpp Grammar/SchemaKeywords.cpp
        Grammar/StringGrammar.cpp Grammar/Strings.cpp
        Replies/CallScanner.cpp Replies/Harmony.cpp Replies/JsonText.cpp Replies/ReadCalls.cpp Replies/ReplyFormat.cpp
        Replies/ReplyGrammar.cpp Replies/ReplyParser.cpp)
keel_uses_xgrammar(keel-chat Grammar/MaskCompiler.cpp)

# The service
keel_sources(keel-chat
    PARTITIONS Service/Answer.ixx Service/Exchange.ixx Service/Worker.ixx
    MODULE_UNITS
        PromptEncoder.cpp Query.cpp Service/Answer.cpp Service/Exchange.cpp Service/Scoring.cpp Service/Service.cpp
        Service/Worker.cpp
    SOURCES Service/StopStrings.cpp)
