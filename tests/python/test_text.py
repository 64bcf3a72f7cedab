"""Detokenising and stop strings, for any tokens and however they are grouped."""

from itertools import accumulate, pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from server.scripted import Output
from sluice import SamplingParams
from sluice._core import FinishReason
from sluice.generation import PlainPrompt, RequestState
from sluice.text.stop_checker import StopChecker
from sluice.text.tokenizer import IncrementalDetokenizer, Tokenizer
from synthetic.configs import EOS, VOCAB_SIZE
from synthetic.text import byte_level_tokenizer, sentencepiece_tokenizer

fragments = st.sampled_from(["a", "b", " ", " the", "\n", "é", "中", "文", "🦀", "\ufffd"])
texts = st.lists(fragments, max_size=30).map("".join)
stop_lists = st.lists(st.lists(fragments, min_size=1, max_size=3).map("".join), max_size=3)


def load(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer.read(folder / "tokenizer.json")


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return load(byte_level_tokenizer(), tmp_path_factory.mktemp("byte_level"))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return load(sentencepiece_tokenizer(), tmp_path_factory.mktemp("sentencepiece"))


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def detokenize(tokenizer, tokens, prompt=()):
    detokenizer = IncrementalDetokenizer(tokenizer, prompt)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def split(sequence, cuts):
    edges = [0, *sorted(cuts), None]
    return [sequence[start:end] for start, end in pairwise(edges)]


def until_first_stop(text, stops):
    """The specification: read one character at a time."""
    for read in accumulate(text):
        if found := [stop for stop in stops if read.endswith(stop)]:
            stop = max(found, key=len)
            return read.removesuffix(stop), stop
    return text, None


@given(tokens=st.lists(st.integers(0, VOCAB_SIZE - 1), max_size=40), text=texts)
def test_any_tokens_give_the_text_of_decoding_them_at_once(byte_level, tokens, text):
    tokens = tokens[:20] + encode(byte_level, text)[1:] + tokens[20:]
    assert "".join(detokenize(byte_level, tokens)) == byte_level.decode(tokens)


@given(prompt=texts, text=texts)
def test_valid_text_is_shown_as_soon_as_it_is_whole(byte_level, prompt, text):
    text = text.replace("\ufffd", "")
    tokens = encode(byte_level, text)
    pieces = detokenize(byte_level, tokens, encode(byte_level, prompt))
    for count, shown in enumerate(accumulate(pieces[:-1]), 1):
        assert shown == byte_level.decode(tokens[:count]).rstrip("\ufffd")
    assert ("".join(pieces), pieces[-1]) == (text, "")


@given(text=texts, cut=st.integers(0, 30))
def test_sentencepiece_keeps_the_space_after_the_prompt(sentencepiece, text, cut):
    whole = "a" + text[:cut] + "b " + text[cut:]
    prompt, tokens = (encode(sentencepiece, part) for part in ("a" + text[:cut] + "b", whole))
    generated = [0, *tokens[len(prompt) :]]  # a special token must not hide the context
    assert "".join(detokenize(sentencepiece, generated, prompt)) == " " + text[cut:]


def test_a_character_in_four_tokens_and_one_cut_short(byte_level):
    tokens = encode(byte_level, "🦀")
    assert detokenize(byte_level, tokens) == ["", "", "", "🦀", ""]
    assert detokenize(byte_level, tokens[:3]) == ["", "", "", "\ufffd"]


def test_saved_truncation_and_padding_are_ignored(tmp_path, byte_level):
    tokenizer = byte_level_tokenizer()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=64)
    assert encode(load(tokenizer, tmp_path), "x y z") == encode(byte_level, "x y z")


@given(text=texts, stops=stop_lists, cuts=st.lists(st.integers(0, 40)))
def test_stops_do_not_depend_on_the_pieces(text, stops, cuts):
    scanner = StopChecker(stops)
    shown = "".join(map(scanner.push, split(text, cuts))) + scanner.flush()
    assert (shown, scanner.matched) == until_first_stop(text, stops)


def test_only_a_possible_stop_is_held_back():
    scanner = StopChecker(["END"])
    assert [scanner.push(piece) for piece in ("an E", "N", "E", "x")] == ["an ", "", "EN", "Ex"]


def test_many_long_stops_that_almost_match():
    """Trying each stop at each held position would take hours."""
    scanner = StopChecker(["a" * 2000 + str(number) + "." for number in range(16)])
    shown = "".join(scanner.push("aaaa") for _ in range(25_000)) + scanner.push("15.x")
    assert (shown, scanner.matched) == ("a" * 98_000, "a" * 2000 + "15.")


def test_token_bytes(byte_level, sentencepiece):
    text = "a b\n中🦀\x00\xad"
    for tokenizer, expected in [(byte_level, text), (sentencepiece, " " + text)]:
        assert b"".join(map(tokenizer.token_bytes, encode(tokenizer, text))) == expected.encode()
    assert byte_level.token_bytes(EOS) == b"<|endoftext|>"
    assert byte_level.token_bytes(VOCAB_SIZE - 1) == b""


def run_scripted(tokenizer, stops, groups, finish):
    prompt, params = PlainPrompt(None, [1]), SamplingParams(stop=stops)
    state = RequestState(SimpleNamespace(tokenizer=tokenizer), prompt, params, [], None, 0)
    text, token_ids = "", []
    for count, group in enumerate(groups, 1):
        reason = finish if count == len(groups) else FinishReason.NONE
        state.update(Output(list(group), reason))
        [piece] = state.take_output().outputs
        text, token_ids = text + piece.text, token_ids + piece.token_ids
        if piece.finish_reason:
            break
    return text, token_ids, piece.finish_reason, piece.stop_reason


@given(text=texts, stops=stop_lists, cuts=st.lists(st.integers(0, 40)), eos=st.booleans())
def test_output_does_not_depend_on_when_tokens_arrive(byte_level, text, stops, cuts, eos):
    tokens = encode(byte_level, text + ".") + [EOS] * eos
    finish = FinishReason.STOP if eos else FinishReason.LENGTH
    groups = [group for group in split(tokens, cuts) if group]
    result = run_scripted(byte_level, stops, groups, finish)
    assert result == run_scripted(byte_level, stops, [[token] for token in tokens], finish)

    shown, token_ids, reason, stop = result
    assert (shown, stop) == until_first_stop(text + ".", stops)
    if stop is None:
        assert (token_ids, reason) == (tokens, "stop" if eos else "length")
    else:
        assert reason == "stop"
        assert byte_level.decode(token_ids).startswith(shown + stop)
        assert stop not in byte_level.decode(token_ids[:-1]).rstrip("\ufffd")
