# Templates

# Structured output and tool calls

# The service
