/// Text in and text out: chat templates, structured output, tool calls, and a service that any thread can use.
export module Keel.Chat;

export import :ChatTemplate;
export import :Conversation;
export import :Grammar;
export import :PromptEncoder;
export import :Query;
export import :Reply;
export import :Service;
