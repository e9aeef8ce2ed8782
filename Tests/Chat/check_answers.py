"""Has jsonschema and re judge answers that were sampled at random under Keel's masks.

Usage: check_answers.py SAMPLER [SEED [RANDOM_FORMATS]]
"""

import collections
import datetime
import json
import random
import re
import subprocess
import sys

import jsonschema
from answer_formats import REGEXES, SCHEMAS, random_regex, random_schema

# Just enough of each family's template for Keel to know it by.
TEMPLATES = {
    "hermes": '<think></think><tool_call>{"name": , "arguments": }</tool_call>',
    "xml": "<think></think><tool_call><function=><parameter=>",
    "llama": 'ipython {"name": , "parameters": }',
    "mistral list": "[TOOL_CALLS][",
    "mistral named": "[THINK][/THINK][TOOL_CALLS][CALL_ID][ARGS]",
    "mistral without ids": "[TOOL_CALLS][ARGS]",
    "gemma": "<|channel>thought<channel|><|tool_call>call:",
    "function gemma": "<start_function_call>call:",
    "harmony": "<|channel|><|message|>",
}
SPECIAL = [
    *("<|stop|>", "<|never|>", "<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[THINK]"),
    *("[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *('<|"|>', "<escape>", "<end_function_call>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
]
CLOSING = [
    *('"', "]", "}", '"}', '"]', '",', "}}"),
    *("\n</parameter>\n", "</function>", "</think>\n\n", "@", ".json", ".io"),
]
# These cross the joints of a grammar, or come close to what it forbids.
AWKWARD = [
    *('{"', '":', '":"', '","', '":[', '["', "[{", "]}", "},", "],", '""', '": ', '": "', ", ", '", "', ' "', "  "),
    *(r"\"", r"\\", r"\n", r"\u", r"\u00", r"\ud83d", r"\ude00", r'\ud800"', r"\uD8", "d83d", "dc00", "\n\n", "\t"),
    *("é", "長崎", "⛵", "😀", "\u2028", "\ufeff", "00", "10", "99", "0.", ".5", "-0", "-1", "1e", "e+", "25", "29"),
    *("-02-", "true", "null", "None", "the", "http://", "<|", "</", "<thi", "nk>", ">{", ">\n", "</parameter>"),
]
BROKEN = [b"\xed\xa0", b"\xed\xa0\x80", b"\xc0\x80", b"\xe0\x80", b"\xf4\x90", b"a\xe9\x95", b'\xb7"', b"\xf0\x9f"]


def vocabulary():
    plain = {*(bytes([byte]) for byte in range(256)), *(text.encode() for text in CLOSING + AWKWARD), *BROKEN}
    closing = {text.encode() for text in CLOSING}
    return [{"bytes": list(text.encode()), "special": True, "closes": True} for text in SPECIAL] + [
        {"bytes": list(text), "special": False, "closes": text in closing} for text in sorted(plain)
    ]


def refuse_constant(name):
    raise ValueError(name)


def validate(data, schema):
    value = json.loads(bytes(data).decode(), parse_constant=refuse_constant)
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # No lone surrogate, and no infinity.
    formats = jsonschema.FormatChecker()
    # jsonschema's own checks of these need further packages.
    formats.checks("date-time", ValueError)(lambda v: not isinstance(v, str) or datetime.datetime.fromisoformat(v))
    formats.checks("time", ValueError)(lambda v: not isinstance(v, str) or datetime.time.fromisoformat(v))
    jsonschema.validators.validator_for(schema)(schema, format_checker=formats).validate(value)


class Judge:
    def __init__(self, program):
        self.sampler = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.counts = collections.Counter()
        print(json.dumps(vocabulary()), file=self.sampler.stdin)

    def check(self, count, may_refuse=False, tools=None, **request):
        tools = tools or {}
        sent = {
            **request,
            "count": count,
            "tools": [json.dumps({"name": n, "parameters": p}) for n, p in tools.items()],
        }
        if "schema" in request:
            sent["schema"] = json.dumps(request["schema"])
        print(json.dumps(sent), file=self.sampler.stdin, flush=True)
        line = self.sampler.stdout.readline()
        assert line, f"the sampler stopped at {sent}"
        reply = json.loads(line)
        if "refusal" in reply:
            assert may_refuse and not re.search("compiled|did not allow", reply["refusal"]), (sent, reply)
            self.counts["refused"] += 1
            return
        assert may_refuse or reply["answers"], f"no answer ended under {sent}"
        self.counts["too long"] += count - len(reply["answers"])
        for answer in reply["answers"]:
            try:
                self.judge(answer, request, tools)
            except Exception as error:
                texts = [bytes(answer["text"]), *(bytes(arguments) for _, arguments in answer["calls"])]
                raise AssertionError(f"{texts} under {sent}") from error

    def judge(self, answer, request, tools):
        self.counts["reasoned"] += answer["reasoned"]
        text = bytes(answer["text"])
        assert b"<|never|>" not in text
        if answer["calls"]:
            assert not text and (request.get("several", True) or len(answer["calls"]) == 1)
            for name, arguments in answer["calls"]:
                validate(arguments, tools[name])
            self.counts["calls"] += 1
        elif "schema" in request:
            validate(text, request["schema"])
            self.counts["schemas"] += 1
        else:
            assert re.fullmatch(
                request["regex"], text.decode(), re.ASCII if r"\s" not in request["regex"].lower() else 0
            )
            self.counts["regexes"] += 1


def wrapped(schema):
    """As a tool's parameters."""
    if isinstance(schema, dict) and ("$schema" in schema or "$ref" in json.dumps(schema)):
        return schema
    return {"type": "object", "properties": {"x": schema, "y": {"type": "boolean"}}, "required": ["x"]}


def main():
    judge = Judge(sys.argv[1])
    rng = random.Random(int(sys.argv[2]) if len(sys.argv) > 2 else 1)
    rounds = int(sys.argv[3]) if len(sys.argv) > 3 else 150

    for schema in SCHEMAS:
        judge.check(25, schema=schema)
    for regex in REGEXES:
        judge.check(15, regex=regex)
    for _ in range(rounds):
        judge.check(4, may_refuse=True, schema=random_schema(rng))
        judge.check(4, may_refuse=True, regex=random_regex(rng))

    for template in TEMPLATES.values():
        tools = {"book": SCHEMAS[0], "ping": {"type": "object", "properties": {}}}
        for prompt in ("", "<think>\n", "</think>\n\n", "<|channel|>analysis<|message|>"):
            judge.check(4, template=template, prompt=prompt, tools=tools, several=bool(prompt))
            judge.check(4, template=template, prompt=prompt, tools=tools, schema=SCHEMAS[1])
            judge.check(4, template=template, prompt=prompt, regex=r"[\s\S]{1,12}")
        for schema in rng.sample(SCHEMAS, 10) + [random_schema(rng) for _ in range(rounds // 15)]:
            judge.check(2, may_refuse=True, template=template, tools={"f": wrapped(schema)})

    judge.sampler.stdin.close()
    assert judge.sampler.wait() == 0
    counts = judge.counts
    print(dict(counts))
    assert (
        counts["schemas"] >= 1000 and counts["regexes"] >= 500 and counts["calls"] >= 200 and counts["reasoned"] >= 50
    )
    assert counts["too long"] < counts["schemas"] / 20


if __name__ == "__main__":
    main()
