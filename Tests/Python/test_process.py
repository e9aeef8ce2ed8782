"""The interpreter's exit, and fork."""

import pytest
from support import run_program

ENDLESS = {
    "generating": "model = keel.LanguageModel(TINY); work = lambda: model.generate(['It'] * 50, ignore_eos=True)",
    "masking": "model = keel.LanguageModel(TINY); work = lambda: model.generate('It', mask=lambda *_: time.sleep(0))",
    "a hung mask": "model = keel.LanguageModel(TINY); "
    "work = lambda: model.generate('It', mask=lambda *_: time.sleep(99))",
    "loading": "work = lambda: keel.LanguageModel(TINY)",
    "embedding": "model = keel.TextEncoder(MODELS + '/bert'); work = lambda: model.embed(['a text'] * 100_000)",
    "images": "model = keel.ImageClassifier(MODELS + '/vit'); "
    "work = lambda: model.classify([MODELS + '/../Vision/wide.jpg'] * 10_000)",
    "a pipeline": "graph = keel.PipelineGraph(); graph.output(graph.add('random__Uniform', shape=[100_000])); "
    "pipeline = keel.Pipeline(graph); work = lambda: pipeline.run()[0].numpy()",
    "an unfed pipeline": "graph = keel.PipelineGraph(); graph.output(graph.input('x', blocking=True)); "
    "work = keel.Pipeline(graph).run",
}


@pytest.mark.parametrize("name", ENDLESS)
def test_python_exits_cleanly_while_daemon_threads_work(name):
    printed = run_program(f"""
        {ENDLESS[name]}
        def loop():
            while True:
                work()
        for _ in range(2):
            threading.Thread(target=loop, daemon=True).start()
        time.sleep(0.15)
        print("leaving")
    """)
    assert printed == "leaving\n"


def test_models_work_in_exit_handlers_and_streams_may_be_left_running():
    printed = run_program("""
        import atexit
        model = keel.LanguageModel(TINY, sequences=3)
        atexit.register(lambda: print(model.generate("It was a fine morning", max_tokens=6)))
        streams = [model.generate_stream("It", ignore_eos=True, mask=mask) for mask in (None, lambda *_: None)]
    """)
    assert printed == ", and the two young ladies\n"


def test_the_child_of_a_fork_is_refused_its_parents_threads_and_exits():
    printed = run_program("""
        import os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        model = keel.LanguageModel(TINY, "cpu")
        if (child := os.fork()) == 0:
            try:
                model.generate("It")
            except RuntimeError as error:
                print("fork" in str(error))
            del model
            print(len(keel.LanguageModel(TINY, "cpu").generate("It", max_tokens=2).ids))
            sys.exit()
        print(os.waitpid(child, 0)[1], len(model.generate("It", max_tokens=3).ids))
    """)
    assert printed == "True\n2\n0 3\n"
