keel_sources(keel-chat
    INTERFACES ChatTemplate.ixx Conversation.ixx Grammar.ixx Keel.Chat.ixx Query.ixx Reply.ixx Service.ixx)
target_link_libraries(keel-chat PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

# Templates

# Structured output and tool calls

# The service
