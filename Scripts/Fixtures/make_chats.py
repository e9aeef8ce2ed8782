"""Writes Tests/Data/Chat: what transformers' apply_chat_template makes of small templates, folders and conversations.

Needs transformers and jinja2, and downloads SmolLM2's tokenizer. It builds on a tokenizer from make_tokenizers.py.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from template_snippets import SNIPPETS, VARIABLES
from transformers import AutoTokenizer

Json = dict[str, Any]

DATA = Path(__file__).resolve().parents[2] / "Tests/Data/Chat"
TOKENIZER = DATA.parent / "Tokenizers/qwen2/tokenizer.json"
CONFIG = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}


def says(role: str, content: Any, **others: Any) -> Json:
    return {"role": role, "content": content, **others}


def calls(arguments: Any, content: Any = "") -> Json:
    call = {"id": "c1", "type": "function", "function": {"name": "tides", "arguments": arguments}}
    return says("assistant", content, tool_calls=[call])


def parts(*texts: str) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]


SYSTEM = says("system", "Be brief.")
QUESTION = says("user", " When is high tide in 長崎? ")
ANSWER = says("assistant", "<think>Hm.</think> At noon.")
RESULT = says("tool", '{"at": 12.0}', tool_call_id="c1")
ARGUMENTS = {"port": '長崎 "N"', "days": [1, 2.0], "all": True}
PROPERTIES = {"port": {"type": "string"}, "days": {"type": "array", "items": {"enum": [1, 2.0]}}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tides", "description": "<Tides> & é", "parameters": SCHEMA}}]

CONVERSATIONS: dict[str, Json] = {
    "plain": {"messages": [QUESTION]},
    "turns": {"messages": [SYSTEM, QUESTION, ANSWER, QUESTION]},
    "no thinking": {"messages": [QUESTION], "chat_template_kwargs": {"enable_thinking": False}},
    "reasoning": {"messages": [QUESTION, {**ANSWER, "reasoning": " Why? "}]},
    "tools": {
        "messages": [SYSTEM, QUESTION, {**calls(ARGUMENTS), "reasoning_content": "Ask."}, RESULT],
        "tools": TOOLS,
    },
    "refused": {"messages": [says("narrator", "Dawn.")]},
}


def each(body: str) -> str:
    return "{% for m in messages %}" + body + ";{% endfor %}"


def each_call(body: str) -> str:
    return each("{{ m.content }}{% for c in m.tool_calls %}{% set a = c.function.arguments %}" + body + "{% endfor %}")


IN_PARTS = says("user", parts("High ", "tide?"))
JOINED = says("user", "High tide?")
READS_PARTS = "{% for p in m.content %}<{{ p.text }}>{% endfor %}"
UNUSUAL = says("tool", {"z": 1}, thinking="a", name=None, weight=[0.5])
THINKING = says("assistant", [{"type": "thinking", "thinking": "Hm."}, *parts("Noon.")])
NOT_BOTH = "{{ raise_exception('Not both') if m.tool_calls and m.content and m.thinking }}{{ m.thinking }}"
AS_TEXT = json.dumps(ARGUMENTS, separators=(",", ":"))

# A template, a message in one of OpenAI's forms, and the message that the template should get.
FORMS: dict[str, tuple[str, Json, Json]] = {
    "parts would be printed": (each("{{ m.content }}"), IN_PARTS, JOINED),
    "parts would be JSON": (each("{{ m.content|tojson }}"), IN_PARTS, JOINED),
    "parts would fail": (each("{{ '>' + m.content }}"), IN_PARTS, JOINED),
    "parts would be dropped": (each("{{ m.content if m.content is string }}"), IN_PARTS, JOINED),
    "one part would be read": (each("{{ m.content if m.content is string else m.content[0].text }}"), IN_PARTS, JOINED),
    "parts are read": (each(READS_PARTS), IN_PARTS, IN_PARTS),
    "only a user's parts are read": (
        each("{% if m.role == 'user' %}" + READS_PARTS + "{% else %}{{ m.content }}{% endif %}"),
        {**IN_PARTS, "role": "system"},
        {**JOINED, "role": "system"},
    ),
    "arguments become JSON": (each_call("{{ a|tojson }}"), calls(AS_TEXT), calls(ARGUMENTS)),
    "arguments are listed": (each_call("{{ a|items|list }}"), calls(AS_TEXT), calls(ARGUMENTS)),
    "arguments are added": (each_call("{{ '>' + a }}"), calls(AS_TEXT), calls(AS_TEXT)),
    "arguments are printed": (each_call("{{ a }}"), calls(AS_TEXT), calls(AS_TEXT)),
    "arguments are empty": (each_call("{{ a|tojson }}"), calls(""), calls({})),
    "arguments are cut short": (each_call("{{ a|tojson }}"), calls('{"a'), calls('{"a')),
    "null would fail": (each("{{ '>' + m.content }}"), calls({}, None), calls({}, "")),
    "null is absent": (each("{{ m.content is defined }}"), calls({}, None), calls({}, None)),
    "no calls would fail": (
        each("{{ m.tool_calls[0].id if 'tool_calls' in m }}"),
        {**ANSWER, "tool_calls": []},
        ANSWER,
    ),
    "developer is unknown": (each("{{ m.role }}"), says("developer", "Hi"), says("system", "Hi")),
    "developer is known": (each("{{ m.role == 'developer' }}"), says("developer", "Hi"), says("developer", "Hi")),
    "thinking parts are read": (each("{% for p in m.content %}<{{ p[p.type] }}>{% endfor %}"), THINKING, THINKING),
    "text beside a reasoned call would fail": (
        each(NOT_BOTH),
        {**calls({}, "Wait."), "thinking": "Ask."},
        {**calls({}), "thinking": "Ask.\nWait."},
    ),
    "keys are kept": (each("{{ m }}"), UNUSUAL, UNUSUAL),
}

TOKENS = "{{ bos_token }},{{ eos_token }},{{ unk_token }},{{ pad_token }},{{ image_token }},{{ marker }}"
NAMED = [{"name": name, "template": name} for name in ("rag", "tool_use", "default")]

# The files that each folder has, besides a tokenizer.json.
FOLDERS: dict[str, Json] = {
    "a setting": {"tokenizer_config.json": {**CONFIG, "chat_template": TOKENS}},
    "named settings": {"tokenizer_config.json": {**CONFIG, "chat_template": NAMED}},
    "only for tools": {"tokenizer_config.json": {**CONFIG, "chat_template": NAMED[:2]}},
    "a file hides the settings": {
        "tokenizer_config.json": {**CONFIG, "chat_template": NAMED},
        "chat_template.jinja": "{% if true %}\r\nfile\r\n{% endif %}\r\n.\r\n",
    },
    "a second file": {
        "tokenizer_config.json": CONFIG,
        "chat_template.jinja": "usual",
        "additional_chat_templates/tool_use.jinja": "{{ tools|length }} {{ eos_token }}",
        "additional_chat_templates/rag.jinja": "{% damaged",
    },
    "tokens of every form": {
        "tokenizer_config.json": {
            **CONFIG,
            "bos_token": None,
            "eos_token": {"__type": "AddedToken", "content": "<|endoftext|>"},
            "image_token": "<image>",
            "extra_special_tokens": {"marker": "<marker>"},
        },
        "chat_template.jinja": TOKENS,
    },
    "a map of tokens": {
        "tokenizer_config.json": CONFIG,
        "special_tokens_map.json": {"eos_token": "<|im_start|>", "pad_token": {"content": "<pad>"}},
        "chat_template.jinja": TOKENS,
    },
    "a class's own tokens": {
        "tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer"},
        "chat_template.jinja": TOKENS,
    },
}


def text_of(file: Any) -> str:
    return file if isinstance(file, str) else json.dumps(file, ensure_ascii=False)


def load(files: Json) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(TOKENIZER, folder)
        for name, file in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(text_of(file).encode())
        return AutoTokenizer.from_pretrained(folder)


def render(tokenizer: Any, conversation: Json, template: str | None = None, **options: Any) -> Any:
    """None if transformers fails."""
    options = {
        "tokenize": False,
        "add_generation_prompt": True,
        **options,
        **conversation.get("chat_template_kwargs", {}),
    }
    try:
        return tokenizer.apply_chat_template(
            conversation["messages"], conversation.get("tools"), chat_template=template, return_dict=False, **options
        )
    except Exception:
        return None


def case(tokenizer: Any, name: str, conversation: Json, template: str | None = None) -> Json:
    """A conversation is stored as a string, so that the tests keep the order of its keys."""
    return {
        "name": name,
        "conversation": text_of(conversation),
        "text": render(tokenizer, conversation, template),
        "closed": render(tokenizer, conversation, template, add_generation_prompt=False),
        "ids": render(tokenizer, conversation, template, tokenize=True),
    }


def write(name: str, cases: list[Json]) -> None:
    lines = ",\n".join(json.dumps(one, ensure_ascii=False, separators=(",", ":")) for one in cases)
    (DATA / name).write_text(f"[\n{lines}\n]\n", encoding="utf-8")


def main() -> None:
    tokenizer = load({"tokenizer_config.json": CONFIG})
    (DATA / "tokenizer_config.json").write_text(text_of(CONFIG) + "\n", encoding="utf-8")

    sample = {"messages": [QUESTION], "chat_template_kwargs": VARIABLES}
    (DATA / "variables.json").write_text(text_of(sample) + "\n", encoding="utf-8")
    write("snippets.json", [{"template": snippet, "text": render(tokenizer, sample, snippet)} for snippet in SNIPPETS])

    template = (DATA / "tools.jinja").read_text(encoding="utf-8")
    write("conversations.json", [case(tokenizer, name, one, template) for name, one in CONVERSATIONS.items()])

    forms = []
    for name, (template, given, meant) in FORMS.items():
        text = render(tokenizer, {"messages": [meant]}, template)
        forms.append({"name": name, "template": template, "conversation": text_of({"messages": [given]}), "text": text})
    write("forms.json", forms)

    folders = []
    for name, files in FOLDERS.items():
        loaded = load(files)
        usual, with_tools = (render(loaded, {"messages": [QUESTION], "tools": tools}) for tools in (None, TOOLS))
        texts = {path: text_of(file) for path, file in files.items()}
        folders.append({"name": name, "files": texts, "usual": usual, "tools": with_tools, "end": loaded.eos_token})
    write("folders.json", folders)

    turns = [
        QUESTION,
        says("assistant", "At noon."),
        says("user", "And low?\n"),
        says("assistant", " At six."),
        QUESTION,
    ]
    published = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    write("smollm2.json", [case(published, "three turns", {"messages": turns})])


if __name__ == "__main__":
    main()
