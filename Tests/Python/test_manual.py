import re

from support import MODELS, ROOT, SMOL, learnt, require_cached


def test_the_manuals_examples_run(tmp_path, monkeypatch, capsys):
    require_cached(SMOL, learnt("minilm")["model"], learnt("ms-marco")["model"])
    page = (ROOT / "Docs" / "python.md").read_text(encoding="utf-8")
    examples = "\n".join(re.findall(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL))

    # A tiny model and the tests' pictures stand in for what the reader would bring.
    examples = examples.replace("google/vit-base-patch16-224", str(MODELS / "vit"))
    (tmp_path / "photo.jpg").symlink_to(ROOT / "Tests/Data/Vision/wide.jpg")
    (tmp_path / "pictures").symlink_to(ROOT / "Tests/Data/Dali/file_reader/data")
    monkeypatch.chdir(tmp_path)
    exec(compile(examples, "python.md", "exec"), {})

    printed = capsys.readouterr().out.splitlines()
    promised = re.findall(r"^print\(.*\)  # (.*)", examples, re.MULTILINE)
    assert len(promised) > 3
    assert [line for line in promised if line not in printed] == []
