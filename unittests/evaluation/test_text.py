import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("paddle_qgemm.evaluation")

from tiny_families import save_tokenizer

from paddle_qgemm.evaluation.text import read_windows

pytestmark = pytest.mark.host

BEGIN, END, USER, ASSISTANT = 1, 2, 3, 4


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize("name", ["chats.jsonl", "chats.txt"])
@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_messages_go_through_the_chat_template(tokenizer, tmp_path, name, encoding, newline):
    chat = [{"role": "user", "content": "10 11"}, {"role": "assistant", "content": "12"}]
    content = lines({"messages": chat}, {"text": "20 21 22", "id": 7}) + "\n"
    (tmp_path / name).write_text(content, encoding, newline=newline)
    windows = read_windows(tmp_path / name, tokenizer, 100, 5, mixed=False)
    assert windows == [[USER, 10, 11, END, ASSISTANT], [12, END], [20, 21, 22]]


def test_every_window_begins_as_the_models_sequences_do(tmp_path):
    (tmp_path / "text").write_text("10 11 12 13 14")
    windows = read_windows(tmp_path / "text", save_tokenizer(tmp_path, begins=True), 100, 3, False)
    assert windows == [[BEGIN, 10, 11], [BEGIN, 12, 13], [BEGIN, 14]]


@given(st.integers(0, 90), st.integers(2, 120), st.integers(2, 40), st.booleans())
def test_no_token_is_taken_twice(tokenizer, tmp_path_factory, words, tokens, window, mixed):
    path = tmp_path_factory.getbasetemp() / "counting.txt"
    path.write_text(" ".join(map(str, range(5, 5 + words))))
    windows = read_windows(path, tokenizer, tokens, window, mixed)
    taken = [token for each in windows for token in each]
    assert all(2 <= len(each) <= window for each in windows)
    assert min(words, tokens) - 1 <= len(set(taken)) == len(taken) <= tokens
    assert mixed or taken == list(range(5, 5 + len(taken)))


@pytest.mark.parametrize("name", ["long.txt", "long.jsonl"])
def test_a_recording_draws_from_all_over_a_long_text(tokenizer, tmp_path, name):
    subjects = [f"{subject} " * 32 for subject in range(10, 14) for _ in range(500)]
    content = "".join(subjects) if "txt" in name else lines(*({"text": s} for s in subjects))
    (tmp_path / name).write_text(content)
    first, drawn = (read_windows(tmp_path / name, tokenizer, 1024, 32, m) for m in (False, True))
    assert {window[9] for window in first} == {10}
    assert {window[9] for window in drawn} >= {10, 11, 12, 13}


@pytest.mark.parametrize(
    "content, message",
    [
        ('{"text": "5 6"}\n{"text": ', "line 2, is not JSON Lines"),
        ('{"prompt": "5 6"}', 'line 1, must be an object with a string "text"'),
        ('{"text": "5"}\n\n[1]', "line 3, must be an object"),
        ('{"messages": [{"from": "human", "value": "5"}]}', 'needs a "role" and a "content"'),
        ("café".encode("latin-1"), "not UTF-8 text"),
        ("5 6 7".encode("utf-16-le"), "not UTF-8 text"),
    ],
)
def test_a_bad_text_is_refused(tokenizer, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=message):
        read_windows(tmp_path / "text", tokenizer, 100, 8, mixed=False)


def test_messages_need_a_chat_template(tmp_path):
    (tmp_path / "text").write_text(lines({"messages": [{"role": "user", "content": "5"}]}))
    with pytest.raises(ValueError, match="no chat template"):
        read_windows(tmp_path / "text", save_tokenizer(tmp_path, template=None), 100, 8, False)
