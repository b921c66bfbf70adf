import collections
import gzip
import json
from pathlib import Path

import pytest

from ninjaless.attention import mask_strategy, read_mask_strategy

PUBLISHED = Path(__file__).parents[3] / "shared" / "data" / "hunyuan_strategy.json.gz"
TEXT = json.dumps({"1_0_1": [5, 6, 10], "0_0_0": [3, 3, 3], "0_0_1": [1, 6, 10], "1_0_0": [5, 3, 3]}, indent=1)
EXPECTED = [[[(3, 3, 3), (1, 6, 10)]], [[(5, 3, 3), (5, 6, 10)]]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["my stratégie.json", "strategy.json.GZ"])
def test_reads_a_file_however_it_was_saved(tmp_path, name, encoding):
    content = TEXT.replace("\n", "\r\n").encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("GZ") else content)
    assert read_mask_strategy(str(tmp_path / name)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "Expecting value.*one JSON object"),
        (TEXT[:-9], "line 19"),
        ("[]", "one JSON object"),
        ("{}", "one JSON object"),
        ("[" * 100_000, "recursion|Expecting value"),
        ('{"0_0": [1, 1, 1]}', "the key '0_0'"),
        ('{"\\u001b[2J": [1, 1, 1]}', r"the key '\\x1b"),
        ('{"0_0_0": [1, 1]}', r"'0_0_0' is \[1, 1\]"),
        ('{"0_0_0": [1, 1, true]}', "three positive integers"),
        ('{"0_0_0": [1, 1, 1], "0_0_0": [3, 3, 3]}', "appears twice"),
        ('{"0_0_0": [1, 1, 1], "999999999_999999999_2": [1, 1, 1]}', "'0_0_1' is missing"),
    ],
    ids=range(11),
)
def test_says_what_is_wrong(tmp_path, content, message):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(ValueError, match=f"bad.json' is no mask strategy: .*({message})"):
        read_mask_strategy(tmp_path / "bad.json")


def test_refuses_a_cut_or_huge_archive(tmp_path, monkeypatch):
    path = tmp_path / "strategy.json.gz"
    path.write_bytes(gzip.compress(TEXT.encode())[:-12])
    with pytest.raises(ValueError, match="ended before"):
        read_mask_strategy(path)
    monkeypatch.setattr(mask_strategy, "SIZE_LIMIT", 2**20)
    path.write_bytes(gzip.compress(b" " * 2**21))
    with pytest.raises(ValueError, match="larger than 1 MiB"):
        read_mask_strategy(path)


@pytest.mark.skipif(not PUBLISHED.exists(), reason="HunyuanVideo's published strategy is not beside the checkout")
def test_reads_the_published_strategy():
    steps = read_mask_strategy(PUBLISHED)
    assert (len(steps), len(steps[0]), len(steps[0][0])) == (50, 60, 24)
    counts = collections.Counter(window for layers in steps for windows in layers for window in windows)
    assert (counts[5, 6, 10], counts[5, 3, 3], counts[5, 6, 1]) == (21600, 20380, 1464)
