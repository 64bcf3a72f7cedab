"""The flags of `vllm serve` that are not sluice's own, and what becomes of each.

This covers vLLM 0.36, and flags of earlier versions that published lines still have. In the lists,
`=` marks a flag that takes a value, `+` one that takes several, and `?` one that may take one.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from sluice.cli.argument_parser import FlagSpec, Nargs, switch_specs

# vllm_flags.py turns these into sluice's options.
_TRANSLATED = """
    data-parallel-size= data-parallel-size-local= enable-expert-parallel kv-cache-memory-bytes=
    speculative-config= spec-method= spec-model= spec-tokens= generation-config=
    override-generation-config= rope-scaling= rope-theta= tokenizer= tokenizer-revision=
    hf-config-path= download-dir= hf-token? limit-mm-per-prompt= mm-processor-kwargs=
"""

# These cannot change a reply. The server starts, and logs the reason.
_IGNORED = {
    "nothing is compiled at run time, and graphs are recorded as steps need them": """
        compilation-config= optimization-level= performance-mode=
        cudagraph-capture-sizes+ cuda-graph-sizes+ max-cudagraph-capture-size=
        max-seq-len-to-capture= jit-monitor-mode= jit-monitor-verbose
    """,
    "sluice has its own kernels, and `sluice plan` shows which run": """
        additional-config= kernel-config= attention-config= attention-backend= moe-backend=
        linear-backend= mamba-backend= mamba-prefill-backend= mamba-ssu-algorithm=
        gdn-prefill-backend= kda-prefill-backend= kda-decode-backend= sparse-indexer-topk-backend=
        ir-op-priority= enable-flashinfer-autotune monokernel disable-cascade-attn model-impl=
        use-fp64-gumbel use-replayssm replayssm-buffer-len= enable-flash-late-interaction
    """,
    "the plan lays out the cache, within --cache-memory": """
        block-size= mamba-block-size= mamba-cache-mode= num-gpu-blocks-override= watermark=
        enable-extensible-kv-cache disable-hybrid-kv-cache-manager prefix-caching-hash-algo=
        prefix-cache-retention-interval= prefix-match-unit= enable-mamba-shared-prefix-checkpoint
        kv-sharing-fast-prefill swa-bounded-replay use-v2-block-manager enable-cumem-allocator
    """,
    "the cache is never quantised": """
        calculate-kv-scales kv-cache-dtype-skip-layers+ enable-mamba-cache-stochastic-rounding
        mamba-cache-philox-rounds=
    """,
    "sluice offloads with --expert-device, --expert-memory and --cache-dir": """
        swap-space= cpu-offload-gb= cpu-offload-params+ offload-backend= offload-group-size=
        offload-num-in-group= offload-prefetch-step= offload-params+ kv-offloading-size=
        kv-offloading-backend= max-num-inflight-kv-loads= max-async-kv-loads-per-step=
    """,
    "prompts are always split into chunks, as --inter-token-latency-ms directs": """
        enable-chunked-prefill long-prefill-token-threshold= long-prefill-token-threshold-adaptive
        max-num-partial-prefills= max-long-partial-prefills= prefill-schedule-interval=
        enable-prefill-hold prefill-hold-ttft-weight= prefill-hold-max-wait=
    """,
    "there is one scheduler, which --max-num-seqs and --max-num-batched-tokens size": """
        async-scheduling-depth= scheduler-cls=
        scheduler-reserve-full-isl max-num-scheduled-tokens= max-num-active-seqs=
        cache-aware-admission-window= cache-aware-admission-threshold= num-scheduler-steps=
        scheduler-delay-factor= preemption-mode= num-lookahead-slots= multi-step-stream-outputs
        disable-async-output-proc
    """,
    "--max-queued-requests bounds the queue": "max-num-queued-reqs= max-num-queued-tokens=",
    "sluice starts and connects its own ranks, or mpirun does": """
        distributed-executor-backend= data-parallel-backend= data-parallel-address=
        data-parallel-rpc-port= master-addr= master-port= distributed-timeout-seconds=
        cpu-distributed-timeout-seconds= data-parallel-coordinator-startup-timeout-seconds=
        data-parallel-supervisor-port= dp-supervisor-probe-interval-s=
        dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold= dp-sync-interval=
        headless-client-handshake-address= disable-nccl-for-dp-synchronization
        disable-custom-all-reduce enable-shm-tensor-arena ray-workers-use-nsight
        enable-nccl-comm-suspend numa-bind numa-bind-nodes+ numa-bind-cpus+
        enable-batch-sharded-sampling
    """,
    "tensors, layers and sequences are not split": """
        dcp-comm-backend= dcp-q-replicate dcp-kv-cache-interleave-size=
        cp-kv-cache-interleave-size= pp-microbatch-min-tokens= enable-hc-sp
    """,
    "--moe and --dispatch-mode choose how ranks exchange tokens": """
        all2all-backend= all2all-timeout-seconds= enable-dbo ubatch-size= dbo-schedule=
        dbo-decode-token-threshold= dbo-prefill-token-threshold=
    """,
    "experts stay where they are loaded; see `sluice balance` and --expert-placement": """
        enable-eplb eplb-config= expert-placement-strategy= enable-ep-weight-filter
        enable-elastic-ep elastic-ep-max-dp-size=
    """,
    "/health reports a lost or stalled rank; see --stall-timeout": """
        enable-fault-tolerance fault-tolerance-config= watchdog-config=
    """,
    "sluice has one way to read weights": """
        safetensors-load-strategy= safetensors-prefetch-num-threads= model-loader-extra-config=
        safetensors-prefetch-block-size= ignore-patterns+ use-tqdm-on-load pt-load-map-location=
        release-weight-page-cache shuffle-safetensors-files max-parallel-loading-workers=
        allow-deprecated-quantization checkpoint-prepare-on-startup model-share-config=
    """,
    "no code from a checkpoint is run": "trust-remote-code code-revision=",
    "images are decoded, encoded and cached in one way": """
        media-io-kwargs= mm-processor-cache-gb= mm-processor-cache-type=
        mm-processor-device= disable-mm-preprocessor-cache mm-hasher-algorithm= enable-mm-embeds
        mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name= mm-encoder-tp-mode=
        mm-encoder-attn-backend= mm-encoder-attn-dtype= mm-encoder-fp8-scale-path=
        mm-encoder-fp8-scale-save-path= mm-encoder-fp8-scale-save-margin= mm-tensor-ipc=
        mm-encoder-fp8-scale-save-every-wrap interleave-mm-strings skip-mm-profiling
        video-pruning-rate= video-pruning-method= mm-ipc-gpu-memory-gb= mm-device-do-normalize
        disable-chunked-mm-input encoder-cache-size= trust-request-mm-kwargs ec-manager-config=
        mm-tensor-refs-config=
    """,
    "no LoRA adapter is loaded": """
        max-loras= max-lora-rank= max-expert-lora-rank= max-cpu-loras= lora-dtype=
        lora-split-k-reduction= lora-extra-vocab-size= lora-target-modules+ fully-sharded-loras
        enable-tower-connector-lora enable-lora-embedding-modules specialize-active-lora
        enable-mixed-moe-lora-format enable-moe-shared-loras max-lora-cls-labels=
    """,
    "the engine never sleeps": """
        enable-sleep-mode sleep-mode-backend= sleep-mode-offload-cudagraph
        sleep-preserve-parameter-names+
    """,
    "thinking and tool calls are always parsed, as the chat template writes them": """
        enable-auto-tool-choice enable-reasoning chat-template-content-format=
    """,
    "llguidance enforces every schema": """
        structured-outputs-config= guided-decoding-backend= guided-decoding-disable-fallback
    """,
    "it is always on": """
        enable-prompt-tokens-details enable-request-id-headers enable-tokenizer-info-endpoint
        scheduling-policy=
    """,
    "the log has one line for each request, and never its text": """
        enable-log-requests enable-log-outputs enable-log-deltas max-log-len=
        logging-config= log-config-file= log-error-stack disable-log-stats uvicorn-log-level=
        disable-uvicorn-access-log disable-access-log-for-endpoints= aggregate-engine-logging
        enable-logging-iteration-details
    """,
    "/metrics has a fixed set of metrics, and there are no traces": """
        show-hidden-metrics-for-version= otlp-traces-endpoint= collect-detailed-traces+
        per-request-spec-decode-metrics= kv-cache-metrics kv-cache-metrics-sample=
        custom-histogram-buckets= cudagraph-metrics enable-layerwise-nvtx-tracing profiler-config=
        enable-mfu-metrics enable-server-load-tracking enable-per-request-metrics
    """,
    "one process serves HTTP, with fixed limits and pacing": """
        api-server-count= renderer-num-workers= disable-frontend-multiprocessing stream-interval=
        sse-keep-alive-interval= h11-max-incomplete-event-size= h11-max-header-count=
        max-logprobs= max-tokenize-tokens= endpoint-plugin-stop-timeout=
    """,
    "the server has no pages of documentation": "disable-fastapi-docs enable-offline-docs",
    "replies have no system_fingerprint": "fingerprint-mode= fingerprint-value=",
    "Cohere's API is not served": "cohere-is-reasoning-model cohere-format=",
    "vLLM's environment is not checked": "fail-on-environ-validation",
}

_USE_MPIRUN = "start the same line on every host with mpirun, which sets the ranks"

# These would change replies, security, or what other processes count on.
_REFUSED = {
    _USE_MPIRUN: """
        headless data-parallel-rank= data-parallel-hybrid-lb data-parallel-external-lb
        data-parallel-multi-port-external-lb
    """,
    "every server does its own prefill, and shares its cache with no other": """
        kv-transfer-config= kv-events-config= ec-transfer-config= ec-events-config=
        mm-encoder-only tokens-only enable-scale-out enable-prompt-token-ids
    """,
    "merge the adapter into the checkpoint": "enable-lora lora-modules+ default-mm-loras=",
    "vLLM's plugins and classes cannot run here": """
        middleware= logits-processors+ logits-processor-pattern= io-processor-plugin=
        reasoning-parser-plugin= tool-parser-plugin= worker-cls= worker-extension-cls=
        model-class-overrides=
    """,
    "only text generation is implemented": """
        pooler-config= override-pooler-config= diffusion-config= engram-config=
    """,
    "the server speaks only HTTP, on --host and --port": "uds= grpc grpc-port=",
    "the certificate is read once; restart the server to renew it": "enable-ssl-refresh",
    "choose devices with CUDA_VISIBLE_DEVICES or ASCEND_RT_VISIBLE_DEVICES": "device-ids+",
    "a checkpoint's format is detected, and --quantize converts it": "quantization-config=",
    "weights cannot be replaced while the server runs": "weight-transfer-config=",
    "the model runs as its config says; see --hf-overrides": "disable-sliding-window",
    "prompts are text or token ids": "enable-prompt-embeds",
    "the checkpoint's tokenizer is always loaded": "skip-tokenizer-init",
    "a request cannot bring a template; use --chat-template": "trust-request-chat-template",
    "a request can ban tokens with logit_bias": "masked-token-ids+",
    "replies are not watermarked": "watermark-config=",
    "replies hold only text, tokens and logprobs": """
        enable-return-routed-experts return-sampling-mask enable-trace-replay aux-output-config=
    """,
    "a request can ask for it with return_tokens_as_token_ids": "return-tokens-as-token-ids",
    "a request can ask for it with stream_options.include_usage": "enable-force-include-usage",
    "thinking and its effort follow the chat template; see --thinking and --thinking-budget": """
        reasoning-config= reasoning-effort-map= anthropic-disabled-thinking-effort=
    """,
    "a request can leave its tools out": "exclude-tools-when-tool-choice-none",
    "clients run their own tools": "tool-server=",
    "JSON is held to its schema as it is written": """
        guided-decoding-disable-any-whitespace guided-decoding-disable-additional-properties
    """,
}

_STORED_FORMATS = """
    compressed-tensors ascend modelopt modelopt_fp4 modelopt_mixed modelopt_mxfp8 gptq gptq_marlin
    auto_gptq awq awq_marlin auto_awq moe_wna16 auto-round gguf quark None
"""

# The values that mean what sluice does anyway, and the reason to refuse any other.
_ONLY = {
    "pipeline-parallel-size": (
        "1",
        "layers are not split; use --tp-size {}, which splits each one",
    ),
    "decode-context-parallel-size": ("1", "a sequence is not split over ranks"),
    "prefill-context-parallel-size": ("1", "a sequence is not split over ranks"),
    "nnodes": ("1", _USE_MPIRUN),
    "node-rank": ("0", _USE_MPIRUN),
    "data-parallel-start-rank": ("0", _USE_MPIRUN),
    "reasoning-parser": ("qwen3 deepseek_r1", "only <think> tags are read, as by qwen3"),
    "tool-call-parser": (
        "qwen3_coder qwen3_xml hermes granite",
        "the format follows from the chat template: that of qwen3_coder, hermes or granite",
    ),
    "tool-strict-level": ("auto", "a request makes a tool strict with `strict`"),
    "quantization": (
        _STORED_FORMATS,
        "leave it out, since a checkpoint's own format is detected, or use --quantize w8a8 to "
        "convert while loading",
    ),
    "dtype": ("auto bfloat16", "weights run as they are stored; leave it out, or see --quantize"),
    "kv-cache-dtype": ("auto bfloat16", "keys and values are kept in bfloat16; leave it out"),
    "mamba-cache-dtype": ("auto float32", "the recurrent state is kept in float32; leave it out"),
    "mamba-ssm-cache-dtype": (
        "auto float32",
        "the recurrent state is kept in float32; leave it out",
    ),
    "load-format": (
        "auto hf safetensors gguf fastsafetensors instanttensor runai_streamer",
        "weights are read from the checkpoint's safetensors or GGUF files",
    ),
    "config-format": ("auto hf", "only config.json is read"),
    "tokenizer-mode": ("auto hf slow", "only tokenizer.json is read"),
    "logprobs-mode": ("raw_logprobs", "logprobs are those of the model's raw logits"),
    "response-role": ("assistant", "the reply is always the assistant's"),
    "runner": ("auto generate", "only text generation is implemented"),
    "task": ("auto generate", "only text generation is implemented"),
    "convert": ("auto none", "only text generation is implemented"),
}

_SHORT = {
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-O": "--optimization-level",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
}


@dataclass(frozen=True)
class Restriction:
    values: Collection[str]
    reason: str  # {} stands for the value


def _name(entry: str) -> str:
    return "--" + entry.rstrip("=+?")


def _reasons(table: Mapping[str, str]) -> dict[str, str]:
    return {_name(entry): why for why, entries in table.items() for entry in entries.split()}


def _specs() -> dict[str, FlagSpec]:
    lists = [_TRANSLATED, *_IGNORED.values(), *_REFUSED.values(), *(f"{n}=" for n in _ONLY)]
    specs = {}
    for entry in " ".join(lists).split():
        if nargs := {"=": Nargs.ONE, "+": Nargs.SEVERAL, "?": Nargs.OPTIONAL}.get(entry[-1]):
            specs[_name(entry)] = FlagSpec(_name(entry), nargs)
        else:
            specs |= switch_specs(_name(entry))
    return specs | {short: specs[name] for short, name in _SHORT.items()}


IGNORED = _reasons(_IGNORED)
REFUSED = _reasons(_REFUSED)
RESTRICTED = {_name(name): Restriction(ok.split(), why) for name, (ok, why) in _ONLY.items()}
SPECS = _specs()
