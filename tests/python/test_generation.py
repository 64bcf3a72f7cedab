"""`LLM`: prompts, sampling, stopping, streaming and failures."""

import gc
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from accuracy import random_tokens
from sluice import LLM, CheckpointError, Error, RequestError, SamplingParams
from synthetic.configs import CONTEXT, VOCAB_SIZE, tiny_config
from synthetic.storage import edit_json, write_json
from synthetic.text import THINK_START, byte_level_tokenizer, sentencepiece_tokenizer
from synthetic.weights import random_tensors

GREEDY = SamplingParams(temperature=0, max_tokens=40)
PROMPT = "hello world"
HI = [{"role": "user", "content": "hi"}]


def complete(llm, prompt=PROMPT, params=GREEDY, **changes):
    [result] = llm.generate(prompt, replace(params, **changes))
    return result.outputs[0]


@pytest.fixture(scope="module")
def greedy(llm):
    output = complete(llm)
    assert (len(output.token_ids), output.finish_reason) == (40, "length")
    return output


def up_to(token, tokens):
    return tokens[: tokens.index(token) + 1]


def test_text_and_token_prompts_agree(llm, greedy):
    tokenizer = byte_level_tokenizer()
    ids = tokenizer.encode(PROMPT).ids
    results = llm.generate([PROMPT, ids, np.array(ids), tuple(ids)], GREEDY)
    assert [result.prompt for result in results] == [PROMPT, None, None, None]
    assert all(r.prompt_token_ids == ids and r.outputs == [greedy] for r in results)
    assert greedy.text == tokenizer.decode(greedy.token_ids)
    assert complete(llm, ids) == greedy
    assert llm.generate([]) == []


def test_logits(llm):
    logits = llm.logits([1, 2, 3])
    assert (logits.shape, logits.dtype) == ((3, VOCAB_SIZE), np.float32)
    np.testing.assert_array_equal(
        llm.logits("ab"), llm.logits(byte_level_tokenizer().encode("ab").ids)
    )


def test_chat(llm):
    [result] = llm.chat(HI, GREEDY, chat_template_kwargs={"enable_thinking": True})
    assert result.prompt == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n<think>\n"
    assert [replace(result.outputs[0], reasoning="")] == [complete(llm, result.prompt)]
    assert llm.chat([HI, HI], GREEDY) == 2 * llm.chat(HI, GREEDY)


def test_only_plain_prompts_get_the_tokenizers_bos(make_model):
    folder = make_model()
    sentencepiece_tokenizer().save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>"})
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    with LLM(folder) as llm:
        for [result] in (llm.generate("hi", GREEDY), llm.chat(HI, GREEDY)):
            assert result.prompt_token_ids.count(0) == 1


def test_streams_join_into_the_whole(llm):
    for stream, [whole] in [
        (llm.stream(PROMPT, GREEDY), llm.generate(PROMPT, GREEDY)),
        (llm.stream_chat(HI, GREEDY), llm.chat(HI, GREEDY)),
    ]:
        pieces = list(stream)
        assert "".join(piece.text for piece in pieces) == whole.outputs[0].text
        assert [token for piece in pieces for token in piece.token_ids] == whole.outputs[
            0
        ].token_ids
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]


def test_generates_until_the_context_is_full(llm):
    for max_tokens in (None, 10**9):
        output = complete(llm, random_tokens(CONTEXT - 4), max_tokens=max_tokens)
        assert (len(output.token_ids), output.finish_reason) == (4, "length")


class TestStopping:
    def test_stop_string(self, llm, greedy):
        stop = greedy.text[12:15]
        output = complete(llm, stop=["never", stop])
        assert output.text == greedy.text[: greedy.text.index(stop)]
        assert (output.finish_reason, output.stop_reason) == ("stop", stop)
        assert output.token_ids == greedy.token_ids[: len(output.token_ids)]
        assert stop in byte_level_tokenizer().decode(output.token_ids)
        assert all(complete(llm, stop=stop, max_tokens=None) == output for _ in range(5))

    def test_stop_string_ends_only_its_own_request(self, llm, greedy):
        results = llm.generate([PROMPT] * 2, [replace(GREEDY, stop=greedy.text[3:5]), GREEDY])
        assert results[0].outputs[0].finish_reason == "stop"
        assert results[1].outputs == [greedy]

    def test_stop_token(self, llm, greedy):
        token = greedy.token_ids[9]
        output = complete(llm, stop_token_ids=[token], ignore_eos=True)
        assert output.token_ids == up_to(token, greedy.token_ids)
        assert output.text == byte_level_tokenizer().decode(output.token_ids[:-1])
        assert (output.finish_reason, output.stop_reason) == ("stop", token)

    @pytest.mark.parametrize(
        "file", ["config.json", "generation_config.json", "tokenizer_config.json"]
    )
    def test_end_of_sequence_from_each_file(self, make_model, greedy, file):
        folder, token = make_model(), greedy.token_ids[5]
        if file == "tokenizer_config.json":
            edit_json(
                folder / file, eos_token={"content": byte_level_tokenizer().id_to_token(token)}
            )
        else:
            edit_json(folder / file, eos_token_id=[token])
        with LLM(folder) as llm:
            output = complete(llm)
            assert output.token_ids == up_to(token, greedy.token_ids)
            assert (output.finish_reason, output.stop_reason) == ("stop", None)
            assert complete(llm, ignore_eos=True) == greedy


class TestSampling:
    def test_seed(self, llm):
        sampled = replace(GREEDY, temperature=1.5, ignore_eos=True)
        assert complete(llm, params=sampled, seed=7) == complete(llm, params=sampled, seed=7)
        assert complete(llm, params=sampled, seed=7) != complete(llm, params=sampled, seed=8)
        assert complete(llm, params=sampled) != complete(llm, params=sampled)

    def test_defaults_come_from_the_checkpoint(self, make_model, llm):
        advised = {"temperature": 1.7, "top_k": 4, "top_p": 0.9, "repetition_penalty": 1.2}
        folder = make_model()
        write_json(folder / "generation_config.json", advised | {"do_sample": True})
        unset = SamplingParams(seed=3, max_tokens=40)
        with LLM(folder) as advising:
            assert complete(advising, params=unset) == complete(llm, params=unset, **advised)
            assert complete(advising, params=unset) != complete(advising, params=unset, top_k=0)

    @pytest.mark.parametrize(
        "settings",
        [{}, {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.2}, {"top_k": 8, "top_p": 0.7}],
        ids=str,
    )
    def test_distribution(self, llm, settings):
        draws, temperature = 1500, 1.3
        logits = llm.logits([5])[0].astype(np.float64) / temperature
        order = np.argsort(-logits)[: settings.get("top_k")]
        shares = np.exp(logits[order]) / np.exp(logits[order]).sum()
        kept = np.cumsum(shares) - shares < settings.get("top_p", 2)
        kept &= shares >= settings.get("min_p", 0) * shares[0]
        expected = dict(zip(order[kept].tolist(), shares[kept] / shares[kept].sum(), strict=True))

        base = SamplingParams(temperature=temperature, max_tokens=1, **settings)
        results = llm.generate([[5]] * draws, [replace(base, seed=seed) for seed in range(draws)])
        counts = Counter(result.outputs[0].token_ids[0] for result in results)
        assert counts.keys() <= expected.keys()
        for token, share in expected.items():
            assert abs(counts[token] - draws * share) <= 4 * math.sqrt(draws * share) + 2

    @pytest.mark.parametrize(
        ("repetition", "presence", "frequency"),
        [(1.8, 0, 0), (1, 2.0, 0), (1, 0, -0.6), (0.8, 0.5, 0.5)],
    )
    def test_penalties(self, llm, repetition, presence, frequency):
        prompt = random_tokens(60)
        tokens = complete(
            llm,
            prompt,
            max_tokens=80,
            repetition_penalty=repetition,
            presence_penalty=presence,
            frequency_penalty=frequency,
            ignore_eos=True,
        ).token_ids
        unpenalised = llm.logits(prompt + tokens[:-1])[len(prompt) - 1 :]
        assert unpenalised.argmax(axis=1).tolist() != tokens
        for step, logits in enumerate(unpenalised):
            seen = list(set(prompt + tokens[:step]))
            logits[seen] *= np.where(logits[seen] > 0, 1 / repetition, repetition)
            counts = np.bincount(tokens[:step], minlength=VOCAB_SIZE)
            assert (logits - presence * (counts > 0) - frequency * counts).argmax() == tokens[step]


class TestLogprobs:
    @staticmethod
    def assert_follow_from_logits(entries, tokens, logits, count):
        expected = logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)
        for entry, token, row in zip(entries, tokens, expected, strict=True):
            ranks = {best: rank for rank, best in enumerate(np.argsort(-row)[:count].tolist(), 1)}
            assert list(entry) == list(dict.fromkeys([token, *ranks]))
            for other, found in entry.items():
                assert found.logprob == pytest.approx(row[other], abs=1e-5)  # float32 near 10
                assert found.rank == ranks.get(other)

    @pytest.mark.parametrize("count", [0, 3])
    def test_of_prompt_and_output(self, llm, count):
        prompt = random_tokens(9)
        params = replace(GREEDY, temperature=2, seed=1, max_tokens=8, ignore_eos=True)
        [result] = llm.generate(prompt, replace(params, logprobs=count, prompt_logprobs=count))
        [output] = result.outputs
        tokens = prompt + output.token_ids
        entries = result.prompt_logprobs + output.logprobs
        assert entries[0] is None
        self.assert_follow_from_logits(entries[1:], tokens[1:], llm.logits(tokens[:-1]), count)
        own = [entry[token].logprob for token, entry in zip(tokens[9:], entries[9:], strict=True)]
        assert output.cumulative_logprob == pytest.approx(sum(own))

    def test_scoring_alone(self, llm):
        [result] = llm.generate("ab the", SamplingParams(max_tokens=0, prompt_logprobs=0))
        assert [found.decoded_token for found in result.prompt_logprobs[1].values()] == [" the"]
        assert (result.outputs[0].token_ids, result.outputs[0].logprobs) == ([], None)
        with pytest.raises(RequestError, match="prompt_logprobs"):
            next(llm.stream("ab the", SamplingParams(prompt_logprobs=0)))

    def test_end_at_a_stop_string_and_stream_alike(self, llm, greedy):
        params = replace(GREEDY, logprobs=1, stop=greedy.text[12:15])
        whole, pieces = complete(llm, params=params), list(llm.stream(PROMPT, params))
        assert [next(iter(entry)) for entry in whole.logprobs] == whole.token_ids
        assert [entry for piece in pieces for entry in piece.logprobs] == whole.logprobs
        assert pieces[-1].cumulative_logprob == whole.cumulative_logprob


def test_logit_bias(llm, greedy):
    assert complete(llm, logit_bias={7: 100}, max_tokens=3).token_ids == [7, 7, 7]
    assert (
        greedy.token_ids[0] not in complete(llm, logit_bias={greedy.token_ids[0]: -100}).token_ids
    )


def test_the_next_turn_resumes_before_the_dropped_thinking(model):
    question = [{"role": "user", "content": "q" * 100}]
    later = [*question, {"role": "assistant", "content": "a", "reasoning": "hm"}, *HI]
    with LLM(model) as llm:
        first, second = (
            llm.chat(messages, GREEDY, chat_template_kwargs={"enable_thinking": True})[0]
            for messages in (question, later)
        )
    assert first.num_cached_tokens == 0
    assert second.num_cached_tokens == first.prompt_token_ids.index(THINK_START)


class TestBadRequests:
    @pytest.mark.parametrize(
        ("prompt", "cause"),
        [
            ("", "empty"),
            ([], "empty"),
            ([1] * (CONTEXT + 1), f"{CONTEXT + 1}.*{CONTEXT}"),
            ([1, VOCAB_SIZE], f"token id {VOCAB_SIZE}"),
            ([-1], "token id -1"),
            ([2**70], f"token id {2**70}"),
            ([1.5], "float"),
            (b"bytes", "bytes"),
            (None, "string or a list of token ids"),
            ("half \ud83e", "character 5"),
        ],
    )
    def test_prompt(self, llm, greedy, prompt, cause):
        with pytest.raises(RequestError, match=cause):
            llm.generate([PROMPT, prompt], GREEDY)
        with pytest.raises(RequestError, match=cause):
            llm.logits(prompt)
        assert complete(llm) == greedy

    @pytest.mark.parametrize(
        ("name", "value"),
        [
            ("temperature", -1),
            ("temperature", math.nan),
            ("temperature", "hot"),
            ("top_k", -2),
            ("top_k", 1.5),
            ("top_p", 0),
            ("top_p", 1.1),
            ("min_p", 2),
            ("repetition_penalty", 0),
            ("presence_penalty", math.inf),
            ("seed", -1),
            ("max_tokens", -1),
            ("max_tokens", 2**40),
            ("stop", ["fine", ""]),
            ("stop", ""),
            ("stop", 5),
            ("stop_token_ids", 5),
            ("logit_bias", {VOCAB_SIZE: 1}),
            ("logit_bias", {1: 101}),
            ("logit_bias", {"1": 1}),
            ("logprobs", 21),
            ("prompt_logprobs", -1),
        ],
    )
    def test_parameter(self, llm, name, value):
        with pytest.raises(RequestError, match=name):
            complete(llm, **{name: value})

    def test_parameters_for_another_batch(self, llm):
        with pytest.raises(RequestError, match="3 prompts"):
            llm.generate(["a", "b", "c"], [GREEDY] * 2)
        with pytest.raises(RequestError, match="SamplingParams"):
            llm.generate("a", {"temperature": 0})

    def test_nan_fails_only_its_own_request(self, make_model, llm):
        tensors = random_tensors(tiny_config())
        poison = VOCAB_SIZE - 1
        tensors["model.embed_tokens.weight"][poison] = np.nan
        with LLM(make_model(tensors=tensors), max_num_seqs=2) as poisoned:
            with pytest.raises(RequestError, match=r"prompt 0 failed.*finite") as failure:
                poisoned.generate([[1, poison, 2], PROMPT, PROMPT], GREEDY)
            with pytest.raises(RequestError, match="finite"):
                list(poisoned.stream([poison], GREEDY))
        failed, *others = (result.outputs[0] for result in failure.value.outputs)
        assert (failed.text, failed.finish_reason) == ("", "error")
        assert others == [complete(llm)] * 2


def test_token_ids_need_no_tokenizer(make_model, greedy):
    folder = make_model()
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink()
    ids = byte_level_tokenizer().encode(PROMPT).ids
    with LLM(folder) as llm:
        assert complete(llm, ids) == replace(greedy, text="")
        assert llm.logits(ids)[-1].argmax() == greedy.token_ids[0]
        with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
            complete(llm, PROMPT)
        with pytest.raises(RequestError, match=r"tokenizer\.json"):
            complete(llm, ids, stop="x")


class TestLifetime:
    ENDLESS = replace(GREEDY, max_tokens=None, ignore_eos=True)

    @pytest.fixture(scope="class")
    @classmethod
    def long_model(cls, make_model):
        return make_model(tiny_config(max_position_embeddings=1 << 20))

    def test_leaving_a_stream_frees_its_slot(self, long_model, greedy):
        with LLM(long_model, max_num_seqs=1) as llm:
            for _piece in llm.stream(PROMPT, self.ENDLESS):
                break
            assert complete(llm) == greedy

    def test_closing_aborts_streams(self, long_model):
        with LLM(long_model) as llm:
            stream = llm.stream(PROMPT, self.ENDLESS)
            next(stream)
        assert list(stream)[-1].finish_reason == "abort"
        llm.close()
        with pytest.raises(Error, match="closed"):
            complete(llm)

    def test_results_outlive_the_model(self, model, llm, greedy):
        logits, stream = LLM(model).logits([1, 2]), LLM(model).stream(PROMPT, GREEDY)
        gc.collect()
        assert "".join(piece.text for piece in stream) == greedy.text
        np.testing.assert_array_equal(logits, llm.logits([1, 2]))

    def test_many_threads(self, llm, greedy):
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(complete, [llm] * 24)) == [greedy] * 24
