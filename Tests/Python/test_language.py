import gc
import itertools
import json
import re
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import keel
import numpy as np
import pytest
from support import DEVICES, JOINING_TEMPLATE, SMOL, TINY, assert_interrupted, learnt, require_cached

STORED = learnt("keel-tiny")
PROMPT, GREEDY = STORED["prompt"], STORED["greedy"]
TOOL = {
    "type": "function",
    "function": {
        "name": "hoist",
        "parameters": {"type": "object", "properties": {"sail": {"enum": ["jib", "main"]}}, "required": ["sail"]},
    },
}


def load(device="cpu", **options):
    return keel.LanguageModel(TINY, device, **{"weights": "fp32", "chat_template": JOINING_TEMPLATE} | options)


@pytest.fixture(scope="module", params=DEVICES)
def model(request):
    return load(request.param, sequences=4)


def assert_usable(model):
    assert model.generate(PROMPT, max_tokens=8).ids == GREEDY[:8]


def forcing(ids):
    def mask(generated, allowed):
        allowed[:] = False
        allowed[ids[len(generated)]] = True

    return mask


def test_generating_agrees_with_transformers(model):
    reply = model.generate(PROMPT, max_tokens=32)
    assert (reply.prompt_ids, reply.ids, reply.stop_reason) == (STORED["promptIds"], GREEDY, "max_tokens")
    assert str(reply) == reply.text == STORED["greedyText"]
    assert model.generate(np.array(STORED["promptIds"]), max_tokens=np.int64(32)).ids == GREEDY
    assert model.generate(PROMPT, max_tokens=32, repetition_penalty=STORED["penalty"]).ids == STORED["penalised"]


def test_a_published_model_agrees_with_transformers():
    require_cached(SMOL)
    expected = learnt("smollm2")
    assert (
        keel.LanguageModel(SMOL, weights="fp32").generate(expected["prompt"], max_tokens=8).ids
        == expected["greedy"][:8]
    )


def test_a_list_of_prompts_gives_their_replies_in_order(model):
    prompts = [STORED["promptIds"] + GREEDY[:start] for start in range(24)]
    assert [reply.ids for reply in model.generate(prompts, max_tokens=8)] == [GREEDY[n : n + 8] for n in range(24)]
    assert [reply.ids for reply in model.chat([PROMPT, [{"role": "user", "content": PROMPT}]], max_tokens=4)] == [
        GREEDY[:4]
    ] * 2
    assert model.generate([]) == []


def test_threads_get_their_own_replies(model):
    def continue_from(start):
        with model.generate_stream(STORED["promptIds"] + GREEDY[:start], max_tokens=8) as stream:
            return [token for part in stream for token in part.ids]

    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(continue_from, range(24))) == [GREEDY[n : n + 8] for n in range(24)]


def test_a_chat_gives_the_template_its_messages_and_switches(model):
    assert model.has_chat_template
    messages = [{"role": "system", "content": PROMPT[4:20]}, {"role": "user", "content": PROMPT[20:]}]
    reply = model.chat(messages, chat_template_kwargs={"opening": PROMPT[:4]}, max_tokens=32)
    assert (reply.prompt_ids, reply.ids) == (STORED["promptIds"], GREEDY)
    assert reply.message == {"role": "assistant", "content": STORED["greedyText"]}


def test_a_streams_parts_add_up_to_its_reply(model):
    stream = model.chat_stream(PROMPT, max_tokens=32, stop="barouche")
    text = "".join(map(str, stream))
    assert text == stream.reply().text == STORED["greedyText"].partition("barouche")[0]
    assert stream.reply().stop_reason == "stop_string"


def test_sampling_repeats_with_its_seed(model):
    first, other = (model.generate(PROMPT, max_tokens=16, temperature=1.5, top_p=0.95) for _ in range(2))
    assert first.ids != other.ids
    assert model.generate(PROMPT, max_tokens=16, temperature=1.5, top_p=0.95, seed=first.seed).ids == first.ids
    assert model.generate(PROMPT, max_tokens=3, logit_bias={np.int64(77): 100}).ids == [77] * 3
    assert model.generate(PROMPT, max_tokens=1, banned_token_ids=GREEDY[:1]).ids != GREEDY[:1]


@pytest.mark.parametrize("method", ["generate", "chat"])
def test_a_mask_forces_a_text_whose_log_probabilities_are_transformers(model, method):
    ids = STORED["ids"][:20]
    prompt = model.tokenizer.decode(ids[:1])
    reply = getattr(model, method)(prompt, max_tokens=19, mask=forcing(ids[1:]), top_logprobs=3)
    assert reply.ids == [each.id for each in reply.logprobs] == ids[1:]
    assert [each.logprob for each in reply.logprobs] == pytest.approx(STORED["logProbs"][:19], abs=1e-3)
    assert all(len(each.top) == 3 and max(each.top.values()) >= each.logprob for each in reply.logprobs)
    assert getattr(model, method)(prompt, max_tokens=1, logprobs=True).logprobs[0].top == {}


def test_answers_follow_a_schema_or_a_pattern(model):
    schema = {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 8}, "masts": {"enum": [1, 2, 3]}},
        "required": ["name", "masts"],
        "additionalProperties": False,
    }
    for seed in range(5):
        answer = json.loads(model.chat(PROMPT, json_schema=schema, temperature=1, seed=seed).text)
        jsonschema.validate(answer, schema)
        assert list(answer) == ["name", "masts"]
        assert re.fullmatch(r"[a-f]{3}-\d\d", model.generate(PROMPT, regex=r"[a-f]{3}-\d\d", top_k=50, seed=seed).text)


def test_a_tool_call_is_parsed_and_can_be_answered():
    template = """{{ tools | tojson }}{% for message in messages %}{{ message.content }}
        {% for call in message.tool_calls or [] %}
        <tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
        {% endfor %}{% endfor %}"""
    model = load(chat_template=template)
    messages = [{"role": "user", "content": PROMPT}]
    reply = model.chat(messages, tools=[TOOL], tool_choice="required", parallel_tool_calls=False)
    (call,) = reply.tool_calls
    assert call.name == "hoist"
    jsonschema.validate(call.arguments, TOOL["function"]["parameters"])

    messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "Done"}]
    prompt = model.tokenizer.decode(model.chat(messages, tools=[TOOL], max_tokens=1).prompt_ids)
    assert json.loads(re.findall("<tool_call>(.*)</tool_call>", prompt)[0])["arguments"] == call.arguments


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        (PROMPT, {"temprature": 1}, TypeError, "no option 'temprature'"),
        (PROMPT, {"tools": [TOOL]}, TypeError, "no option 'tools'"),
        (PROMPT, {"top_p": 2}, ValueError, "top_p"),
        (PROMPT, {"temperature": float("nan")}, ValueError, "(?i)nan|float"),
        (PROMPT, {"regex": "("}, ValueError, "."),
        (PROMPT, {"stop": object()}, TypeError, "found object"),
        (PROMPT, {"mask": lambda generated, allowed: 1 / 0}, ZeroDivisionError, "division"),
        (PROMPT, {"mask": lambda generated, allowed: allowed}, TypeError, "in place"),
        (b"bytes", {}, TypeError, "found bytes"),
        ([1, 99999], {}, ValueError, "99999"),
        ([PROMPT, "long " * 1000], {}, keel.PromptTooLongError, "512"),
    ],
)
def test_a_bad_query_is_refused_and_does_no_harm(model, prompt, options, error, message):
    with pytest.raises(error, match=message):
        model.generate(prompt, **options)
    assert_usable(model)


def test_a_mask_cannot_wait_for_its_own_model(model):
    with pytest.raises(RuntimeError, match="its own model"):
        model.generate(PROMPT, mask=lambda generated, allowed: model.generate(PROMPT))
    assert_usable(model)


@pytest.mark.parametrize("how", ["drop", "leave"])
def test_a_stream_that_is_dropped_or_left_is_cancelled(how):
    model = load()
    steps = []
    stream = model.generate_stream(PROMPT, ignore_eos=True, mask=lambda *_: steps.append(time.sleep(0.01)))
    next(stream)
    if how == "drop":
        del stream
    else:
        with stream:
            pass
        assert stream.reply().stop_reason == "cancelled"
    assert_usable(model)  # It has one sequence, so this waits for the first query to end.
    assert len(steps) < 200


def test_a_mask_may_hold_the_last_reference_to_its_model():
    owners = [load()]
    gone = weakref.ref(owners[0])
    may_drop = threading.Event()

    def mask(generated, allowed):
        may_drop.wait()
        owners.clear()

    owners.append(owners[0].generate_stream(PROMPT, ignore_eos=True, mask=mask))
    threads = [thread for thread in threading.enumerate() if thread.name == "keel mask"]
    may_drop.set()
    for thread in threads:
        thread.join(10)
        assert not thread.is_alive()
    gc.collect()
    assert threads
    assert gone() is None


def test_ctrl_c_stops_generating(model):
    assert_interrupted(lambda: model.generate([PROMPT] * 2000, ignore_eos=True), after=0.5)
    start = time.monotonic()
    assert_usable(model)
    assert time.monotonic() - start < 5


def test_ctrl_c_frees_a_model_from_a_mask_that_hangs(model):
    never = threading.Event()
    stream = model.generate_stream(PROMPT, mask=lambda *_: never.wait() and None)
    assert_interrupted(lambda: next(stream))
    assert_usable(model)
    never.set()


def test_signal_handlers_run_during_a_load_and_can_stop_it():
    require_cached(SMOL)
    calls = itertools.count(1)

    def interrupt_fourth(*_):  # Signals that a call ignored would run this only once, after it.
        if next(calls) == 4:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt_fourth)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    try:
        with pytest.raises(KeyboardInterrupt):
            keel.LanguageModel(SMOL, "cpu", weights="int4", threads=1)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
