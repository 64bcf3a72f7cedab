"""Hub ids, through the official client and a hub on loopback."""

import json
import re
import threading

import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import save

from fake_hub import REPO, FakeHub
from synthetic.configs import tiny_config
from synthetic.gguf_models import random_tensors as gguf_tensors
from synthetic.gguf_models import write_gguf
from synthetic.storage import MODELSLIM
from synthetic.weights import draft_head_tensors

RUN = ["hi", "--temperature", "0", "--max-tokens", "8"]
FIRST_SHARD, SECOND_SHARD = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


@pytest.fixture
def hub(model):
    with FakeHub() as hub:
        hub.publish(model)
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def sluice(cli, hub, tmp_path):
    env = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "0",
        "no_proxy": "127.0.0.1",
    }
    return lambda *arguments, **more_env: cli(*arguments, env=env | more_env)


def refusal(result):
    assert (result.returncode, result.stdout) == (1, "")
    [message] = result.stderr.splitlines()
    return message


def weights_of(hub):
    return [name for name in hub.downloads if name.endswith(".safetensors")]


def with_a_bit_changed(content):
    return content[:-2] + bytes([content[-2] ^ 1]) + content[-1:]


def test_downloads_what_it_needs_once_and_then_works_offline(hub, sluice, cli, model):
    needed = set(hub.files)
    extras = ["consolidated.safetensors", "pytorch_model.bin", "onnx/model.safetensors", "q4.gguf"]
    hub.files |= dict.fromkeys(extras, b"unused")
    expected = cli("run", model, *RUN).stdout

    assert sluice("run", REPO, *RUN).stdout == expected
    assert sluice("run", REPO, *RUN).stdout == expected
    assert sorted(hub.downloads) == sorted(needed)

    assert sluice("run", REPO, *RUN, HF_HUB_OFFLINE="1").stdout == expected
    hub.refusal = (403, "")
    assert sluice("run", REPO, *RUN).stdout == expected
    assert not json.loads(sluice("plan", REPO, "--json").stdout)["estimate"]


def test_plan_downloads_no_weights(hub, sluice, make_model):
    hub.publish(make_model(layout=MODELSLIM))
    plan = json.loads(sluice("plan", REPO, "--json").stdout)
    assert (plan["estimate"], plan["moe"]["expert_format"]) == (True, "w8a8")
    assert not weights_of(hub)

    assert "not in the cache" in refusal(sluice("run", REPO, *RUN, HF_HUB_OFFLINE="1"))
    assert sluice("run", REPO, *RUN).returncode == 0


def test_resumes_after_a_failed_shard(hub, sluice):
    shard = "model-00002-of-00002.safetensors"
    content = hub.files.pop(shard)
    assert f"lacks the shard {shard}" in refusal(sluice("run", REPO, *RUN))

    hub.claimed_sizes[shard] = len(content)
    assert "404" in refusal(sluice("run", REPO, *RUN))
    hub.files[shard] = content
    assert sluice("run", REPO, *RUN).returncode == 0
    assert len(weights_of(hub)) == 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hidden_size": 65536, "moe_intermediate_size": 65536}, "memory.*short.*would fit"),
        ({"quantization_config": {"quant_method": "hqq"}}, f"{REPO}/config.json.*hqq"),
    ],
)
def test_refuses_from_the_config_alone(hub, sluice, settings, cause):
    hub.files["config.json"] = json.dumps(tiny_config(**settings)).encode()
    assert re.search(cause, refusal(sluice("run", REPO, *RUN)))
    assert not weights_of(hub)


def test_too_big_for_the_disk(hub, sluice):
    hub.claimed_sizes["model-00001-of-00002.safetensors"] = 1 << 60
    message = refusal(sluice("run", REPO, *RUN))
    assert re.search(r"TiB more than is free.*HF_HUB_CACHE.*a model of up to", message)
    assert not weights_of(hub)


def test_a_new_commit_leaves_the_complete_copy_usable(hub, sluice):
    expected = sluice("run", REPO, *RUN).stdout
    hub.push({SECOND_SHARD: with_a_bit_changed(hub.files[SECOND_SHARD])})
    assert json.loads(sluice("plan", REPO, "--json").stdout)["estimate"]
    hub.claimed_sizes[SECOND_SHARD] = 1 << 60
    assert "of disk" in refusal(sluice("run", REPO, *RUN))
    assert sluice("run", REPO, *RUN, HF_HUB_OFFLINE="1").stdout == expected

    # The first shard is the same in both commits, so it needs neither disk nor a download.
    hub.claimed_sizes = {FIRST_SHARD: 1 << 60}
    assert sluice("run", REPO, *RUN).returncode == 0
    assert weights_of(hub) == [FIRST_SHARD, SECOND_SHARD, SECOND_SHARD]


def test_revision(hub, sluice, tmp_path):
    hub.tags["v1"] = hub.commit
    hub.push({"config.json": b'{"model_type": "mamba"}'})
    assert "mamba" in refusal(sluice("plan", REPO))
    assert "no revision 'v2'" in refusal(sluice("plan", REPO, "--revision", "v2"))
    converted = sluice("quantize", REPO, tmp_path / "out", "--to", "w8a8", "--revision", "v1")
    assert converted.returncode == 0
    assert sluice("run", REPO, *RUN, "--revision", "v1", HF_HUB_OFFLINE="1").returncode == 0


def test_a_shard_that_differs_from_the_hubs_hash(hub, sluice, tmp_path):
    damaged = hub.damaged[SECOND_SHARD] = with_a_bit_changed(hub.files[SECOND_SHARD])
    assert re.search(f"{SECOND_SHARD}.*hash", refusal(sluice("run", REPO, *RUN)))
    hub.damaged = {}
    assert sluice("run", REPO, *RUN).returncode == 0

    [cached] = tmp_path.glob(f"hub/*/snapshots/*/{SECOND_SHARD}")
    cached.write_bytes(damaged)
    for result in (sluice("plan", REPO), sluice("run", REPO, *RUN, HF_HUB_OFFLINE="1")):
        assert re.search(f"{SECOND_SHARD}.*hash", refusal(result))


def test_side_files_are_downloaded(hub, sluice, make_model):
    hub.publish(make_model())
    hub.files["mtp.safetensors"] = save(draft_head_tensors(tiny_config()))
    hub.files["chat_template.json"] = b'{"chat_template": "{{ messages[0].content }}"}'
    hub.files["hf_quant_config.json"] = b'{"quantization": {"kv_cache_quant_algo": "FP8"}}'
    assert sluice("run", REPO, *RUN).returncode == 0
    assert sorted(hub.downloads) == sorted(hub.files)


@pytest.fixture
def ggufs(hub, tmp_path):
    """The repository holds a file, a split one in a subfolder, and a vision tower."""
    folder = tmp_path / "published"
    (folder / "Q8_0").mkdir(parents=True)
    write_gguf(folder / "tiny-Q4_K_M.gguf", gguf_tensors(Type.Q4_K))
    write_gguf(folder / "Q8_0/tiny-Q8_0.gguf", gguf_tensors(Type.Q8_0), split_max_tensors=20)
    hub.files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*.gguf")}
    hub.files |= {"mmproj-F16.gguf": b"unused", "config.json": b"{}"}
    return folder


def test_only_the_chosen_gguf_is_downloaded(hub, sluice, cli, ggufs):
    plan = json.loads(sluice("plan", f"{REPO}:Q8_0", "--json").stdout)
    assert (plan["estimate"], plan["moe"]["expert_format"]) == (True, "grouped_int8")
    assert not hub.downloads

    expected = cli("run", ggufs / "Q8_0", *RUN).stdout
    assert sluice("run", f"{REPO}:q8_0", *RUN).stdout == expected
    assert sluice("run", f"{REPO}:Q8_0", *RUN, HF_HUB_OFFLINE="1").stdout == expected
    parts = [f"Q8_0/tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    assert hub.downloads == [*parts, "mmproj-F16.gguf"]
    assert "not in the cache" in refusal(sluice("run", f"{REPO}:Q4_K_M", *RUN, HF_HUB_OFFLINE="1"))


def test_pull_downloads_for_a_later_run(hub, sluice, cli, ggufs):
    path = sluice("pull", f"{REPO}:Q4_K_M", "--language-model-only").stdout.strip()
    assert hub.downloads == ["tiny-Q4_K_M.gguf"]
    expected = cli("run", ggufs / "tiny-Q4_K_M.gguf", *RUN).stdout
    assert cli("run", path, *RUN).stdout == expected != ""


def test_a_choice_of_ggufs_is_listed(hub, sluice, ggufs):
    hub.claimed_sizes["tiny-BF16.gguf"] = 1 << 50
    listing = rf"{REPO}:Q4_K_M .* MiB +fits\n.*:Q8_0 .*fits\n.*:BF16 .*TiB +needs more memory"
    for model in (REPO, f"{REPO}:Q5_K_M"):
        assert re.search(listing, sluice("run", model, *RUN).stderr)
    assert not hub.downloads


def test_a_gguf_is_refused_from_its_header_or_its_hash(hub, sluice, tmp_path):
    name = "tiny-Q4_K_M.gguf"
    hub.files = {name: write_gguf(tmp_path / name, architecture="gemma3").read_bytes()}
    assert re.search(f"{REPO}/{name}.*gemma3", refusal(sluice("run", REPO, *RUN)))
    assert not hub.downloads

    hub.files[name] = write_gguf(tmp_path / name).read_bytes()
    hub.damaged[name] = with_a_bit_changed(hub.files[name])
    assert re.search(f"{name}.*hash", refusal(sluice("run", REPO, *RUN)))


def test_unavailable(hub, sluice):
    assert "no folder or hub model" in refusal(sluice("plan", "owner/misspelt"))
    assert "HF_HUB_OFFLINE" in refusal(sluice("plan", REPO, HF_HUB_OFFLINE="1"))
    hub.refusal = (403, "GatedRepo")
    assert "gated" in refusal(sluice("plan", REPO))
