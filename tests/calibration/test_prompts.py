import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewstep import RequestError
from fewstep_calibration.prompts import MAX_FILE_BYTES, read_prompts, split_prompts


def test_shipped_prompts():
    assert [len(part) for part in split_prompts(read_prompts())] == [48, 16]


def test_files_as_people_save_them(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_bytes("\ufeffa fox \r\n\r\n  雪の寺\ra fox\n#1 fan".encode())
    assert read_prompts(path) == ["a fox", "雪の寺", "#1 fan"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n\n", "no prompts"),
        ("a fox".encode("utf-16"), "UTF-8"),
        ("a fox".encode("utf-16-le"), "zero byte"),
        (b"a\n" + b"b" * 20_001, "Line 2"),
        (b"a\n" * MAX_FILE_BYTES, "larger than"),
        (None, "cannot be read"),
    ],
    ids=range(6),
)
def test_bad_files(tmp_path, data, message):
    if data is not None:
        (tmp_path / "prompts.txt").write_bytes(data)
    with pytest.raises(RequestError, match=message):
        read_prompts(tmp_path / "prompts.txt")


@given(st.lists(st.text(), min_size=2, unique=True))
def test_split_is_a_partition_that_ignores_order(prompts):
    split = split_prompts(prompts)
    assert all(split)
    assert sorted(split.fitting + split.held_out) == sorted(prompts)
    assert split_prompts(prompts[::-1] + prompts) == split


def test_one_prompt_cannot_be_split():
    with pytest.raises(RequestError, match="at least 2"):
        split_prompts(["a fox", "a fox"])
