import shutil
import subprocess
import sys

import keel
import pytest
from support import DATA, MODELS, TINY, read_json

EXPECTED = read_json(DATA / "Decoding" / "cases.json")
OPTIONS = {"weights": "fp32", "threads": 1}

LAUNCHED = f"""
import keel
if keel.launched_rank() == (0, 2):
    model = keel.LanguageModel({str(TINY)!r}, "cpu", launched=True, weights="fp32")
    print(len(model.rank_memory), model.generate("It was a fine morning", max_tokens=40, temperature=0).ids)
else:
    keel.follow({str(TINY)!r}, "cpu")
"""


def test_a_list_of_devices_splits_the_model():
    model = keel.LanguageModel(TINY, "cpu,cpu", rank_timeout=30, **OPTIONS)
    assert model.generate("It was a fine morning", max_tokens=40, temperature=0).text == EXPECTED["text"]
    totals = [share.total for share in keel.rank_footprints(TINY, "cpu", ranks=2, **OPTIONS)]
    assert model.rank_memory == [keel.RankMemory("cpu", total, total, 0) for total in totals]


def test_ranks_are_planned_with_no_gpu():
    assert keel.fewest_ranks(TINY, "h100") == 1
    assert keel.footprint(TINY, "h100").nccl == 0
    shares = keel.rank_footprints(TINY, "h100", ranks=2, context=128)
    assert all(share.nccl > 0 and share.weights < keel.footprint(TINY, "h100").weights for share in shares)
    assert keel.longest_context(TINY, "h100", ranks=2, budget=max(share.peak for share in shares)) == 128


def test_what_cannot_be_split_is_refused():
    with pytest.raises(ValueError, match="a text encoder runs on one device"):
        keel.TextEncoder(MODELS / "bert", "cpu,cpu")
    with pytest.raises(ValueError, match="only the other ranks"):
        keel.follow(TINY, "cpu")
    with pytest.raises(ValueError, match="1 to 1024 ranks"):
        keel.rank_footprints(TINY, "h100", ranks=0)
    with pytest.raises(ValueError, match="rank_timeout"):
        keel.LanguageModel(TINY, "cpu,cpu", rank_timeout=float("nan"))
    assert keel.launched_rank() == (0, 1)


@pytest.mark.skipif(shutil.which("mpirun") is None, reason="no mpirun")
def test_launched_ranks_follow_the_first_until_it_exits():
    line = ["mpirun", "-n", "2", sys.executable, "-c", LAUNCHED]
    done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stdout) == (0, f"2 {EXPECTED['plain']['ids']}\n"), done.stderr
