"""Schemas and regexes for check_answers.py: some that Keel must take, and random ones that it may refuse."""

DRAFT4 = "http://json-schema.org/draft-04/schema#"
DRAFT7 = "http://json-schema.org/draft-07/schema#"
STRING = {"type": "string"}
INTEGER = {"type": "integer"}


def record(*optional, **properties):
    return {"type": "object", "properties": properties, "required": [key for key in properties if key not in optional]}


def listed(items, **keywords):
    return {"type": "array", "items": items, **keywords}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


SCHEMAS = [
    record("notes", "seats", city=STRING, seats={**INTEGER, "minimum": 1, "maximum": 9}, notes=listed(STRING)),
    record(answer={"enum": ["yes", "no"]}, confidence={"type": "number", "minimum": 0, "maximum": 1}),
    {"type": "object"},
    {},
    True,
    STRING,
    {"type": ["number", "null"]},
    {"enum": ['a "quoted"\n\\ \x00 é', 1, 2.5, None, [1, {"k": "v"}], {}]},
    {"type": "string", "enum": ["a", 1]},
    {"const": {"b": [True], "a": ""}},
    {**record("", "é\n", **{"": INTEGER, 'a"b': INTEGER, "é\n": INTEGER}), "additionalProperties": False},
    record("a", "b", "c", a=INTEGER, b=False, c=STRING),
    {**record("a", "b", a=INTEGER, b=INTEGER), "minProperties": 1},
    {"required": ["unnamed"], "additionalProperties": INTEGER},
    {"type": "object", "additionalProperties": listed(INTEGER), "minProperties": 1, "maxProperties": 2},
    {"type": "object", "patternProperties": {"^x-[a-z]+$": INTEGER}, "additionalProperties": False},
    {"type": "object", "propertyNames": {"maxLength": 3}},
    listed(INTEGER, minItems=2, maxItems=4),
    listed({"type": "boolean"}, minItems=130, maxItems=133),
    listed({"type": "null"}, maxItems=100000),
    {"type": "array", "prefixItems": [STRING, INTEGER], "items": {"type": "null"}, "minItems": 1, "maxItems": 3},
    {"$schema": DRAFT7, "type": "array", "items": [INTEGER, STRING], "additionalItems": False, "minItems": 2},
    listed({**STRING, "minLength": 1}, minItems=1),
    listed({**STRING, "minLength": 2, "maxLength": 4}, minItems=1),
    listed({**STRING, "minLength": 6, "maxLength": 9}, minItems=1),
    record(a={**STRING, "minLength": 20}, b={**STRING, "maxLength": 5000}, c={**STRING, "maxLength": 0}),
    record(a={"pattern": r'^["\\\n\x01é]{2,3}$'}, b={"pattern": r"\.json$"}, c={"pattern": "^a|b$|c"}),
    record(
        a={"pattern": "^[a-z][a-z0-9_]*$", "minLength": 3, "maxLength": 255}, b={"pattern": r"^\d+$", "maxLength": 6}
    ),
    record(**{name: {**STRING, "format": name} for name in ("date", "time", "date-time", "uuid", "ipv4", "ipv6")}),
    record(**{name: {**STRING, "format": name} for name in ("email", "hostname", "uri", "duration")}),
    listed({**INTEGER, "exclusiveMinimum": -107, "exclusiveMaximum": 1021}, minItems=4),
    listed({**INTEGER, "minimum": 0.5, "maximum": 2.5}, minItems=4),
    listed({**INTEGER, "minimum": 2**63 - 2, "exclusiveMaximum": 2**63 + 1}, minItems=2),
    listed({**INTEGER, "multipleOf": 25, "minimum": -130}, minItems=4),
    listed({"type": "number", "multipleOf": 7, "minimum": -30, "maximum": 500}, minItems=4),
    listed({"type": "number", "exclusiveMinimum": 0.1, "exclusiveMaximum": 0.1000000000000001}, minItems=4),
    listed({"type": "number", "exclusiveMinimum": -1e-7, "exclusiveMaximum": 0}, minItems=4),
    listed({"type": "number", "minimum": -273.15, "maximum": 1e308}, minItems=4),
    {"$schema": DRAFT4, **listed({**INTEGER, "minimum": 1, "exclusiveMinimum": True, "maximum": 3}, minItems=4)},
    {"allOf": [record(a={**INTEGER, "minimum": 5}), record(a={"type": "number", "maximum": 7}, b=STRING)]},
    {**record("a", "b", a=INTEGER, b=STRING), "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    {"oneOf": [STRING, {**INTEGER, "minimum": 0}, record(radius=INTEGER), record(width=INTEGER)]},
    {"$defs": {"a/b c": INTEGER}, **record(n={"$ref": "#/$defs/a~1b%20c", "maximum": -5})},
    record("next", value=INTEGER, next={"$ref": "#"}),
    # As Pydantic writes them.
    {
        "$defs": {
            "Cat": {**record("kind", kind={"const": "cat", "default": "cat", **STRING}), "title": "Cat"},
            "Dog": {**record("kind", "age", kind={"const": "dog", "default": "dog", **STRING}, age=INTEGER)},
        },
        **record(pet={"oneOf": [ref("Cat"), ref("Dog")], "discriminator": {"propertyName": "kind"}}),
    },
    {
        "$defs": {"Node": record("children", children=listed({"allOf": [ref("Node")], "description": "A child"}))},
        **ref("Node"),
    },
    record(
        url={**STRING, "format": "uri", "minLength": 1, "maxLength": 2083},
        price={"anyOf": [{"type": "number"}, {**STRING, "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]},
        note={"anyOf": [STRING, {"type": "null"}], "default": None, "title": "Note"},
        pair={"type": "array", "prefixItems": [INTEGER, STRING], "minItems": 2, "maxItems": 2},
    ),
    # As Zod does.
    {
        "$schema": DRAFT7,
        **record(
            "nothing",
            count={**INTEGER, "minimum": -(2**53 - 1), "maximum": 2**53 - 1},
            scores={"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
            sides={"propertyNames": {**STRING, "enum": ["l", "r"]}, "required": ["l", "r"], "type": "object"},
            nothing={"anyOf": [{"not": {}}, STRING]},
            email={
                **STRING,
                "format": "email",
                "pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
                r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
            },
        ),
        "additionalProperties": False,
    },
]

REGEXES = [
    "",
    "yes|no|",
    r"^\d{3}-\d{2,4}$",
    r" [A-Z][a-z]*?( \w+){0,2}\.",
    r"(?:a|ab)*(?P<tail>b{2,}|c?)",
    r"[^\W\d]\S\s.[^a-z\s]",
    r"[\u00e0-\u4e10😀\]\\-]{1,5}",
    r"\x00\t\{a}\/",
    r"(^a$)|(^b$)",
    r"[01]{120,140}",
    r"[01]{200,}",
    r"(a\d{0,2}-{1,3})+",
    "<think>a</think>",
]


def random_regex(rng, depth=2, in_loop=False):
    def item():
        # Python's re would take exponential time over loops within loops.
        loops = [] if in_loop else ["*", "+", "{2,}"]
        count = rng.choice(["", "", "", "?", "{0}", "{2}", "{1,3}", "{0,2}", *loops])
        atom = rng.choice(["a", "b", "ab", "é", '"', r"\\", r"\n", r"\d", ".", "[a-c]", "[^a]", "[长-長]"])
        if depth and rng.random() < 0.35:
            atom = f"({random_regex(rng, depth - 1, in_loop or count in loops)})"
        return atom + count

    return "|".join("".join(item() for _ in range(rng.randint(0, 3))) for _ in range(rng.randint(1, 2)))


def random_schema(rng, depth=3):
    def inner():
        return random_schema(rng, depth - 1)

    def number():
        return rng.choice(
            [rng.randint(-12, 12), rng.randint(-3000, 3000), round(rng.uniform(-20, 20), rng.randint(1, 4))]
        )

    def keys():
        return rng.sample("abc", rng.randint(0, 2))

    def counts(*names):
        return dict.fromkeys(names, lambda: rng.randint(0, 7 if "Length" in names[0] else 3))

    numbers = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], number)
    keywords = {
        "integer": {**numbers, "multipleOf": lambda: rng.choice([1, 2, 3, 5, 8, 100])},
        "number": numbers,
        "string": {**counts("minLength", "maxLength"), "pattern": lambda: f"^({random_regex(rng, 0)})$"},
        "boolean": {},
        "null": {},
    }
    if depth:
        keywords["array"] = {
            **counts("minItems", "maxItems"),
            "items": inner,
            "prefixItems": lambda: [inner(), inner()],
        }
        keywords["object"] = {
            **counts("minProperties", "maxProperties"),
            "properties": lambda: {key: inner() for key in keys()},
            "required": keys,
            "additionalProperties": lambda: rng.choice([False, True, inner()]),
        }
    name = rng.choice([*keywords, *list(keywords)[5:]])
    schema = {keyword: make() for keyword, make in keywords[name].items() if rng.random() < 0.4}
    if rng.random() < 0.8:
        schema["type"] = name if rng.random() < 0.8 else sorted({name, rng.choice(list(keywords))})
    if rng.random() < 0.1:
        schema = {"enum": rng.sample([0, 1.0, 1.5, True, None, "", "a", "1", [], {}, {"a": 1}], 3)}
    if depth and rng.random() < 0.3:
        schema = {**(schema if rng.random() < 0.4 else {}), rng.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]}
    return schema
