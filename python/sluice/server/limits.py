"""What a client may ask for. docs/operating/serving.md lists these."""

MIB = 1 << 20

BODY_BYTES = 32 * MIB
BODY_SECONDS = 120  # to upload one
JSON_DEPTH = 64
JSON_VALUES = 2 * MIB  # parsing holds the GIL, so this bounds the pause that other streams see
PROMPT_CHARACTERS = 4 * MIB  # 16 for each token of a 262,144-token context

CHOICES = 128  # n
SEQUENCES = 1024  # prompts times n
BATCH_TOKENS = 16 * MIB  # in the prompts of those sequences
STOPS = 64
STOP_CHARACTERS = 256
STOP_TOKENS = 1024
TOOLS = 1024
TOP_LOGPROBS = 20
PROMPT_LOGPROBS = 2 * MIB  # in one reply, alternatives included
DETOKENIZED_TOKENS = MIB // 2

# Requests that have not reached the engine's queue, which has its own bound.
PREPARING_REQUESTS = 1024
PREPARING_BYTES = 512 * MIB

# Of all replies that are generated and not yet sent.
UNSENT_BYTES = 1024 * MIB

CONNECTIONS = 16384  # or as many as there are descriptors for
SPARE_CONNECTIONS = 64  # of those, for /health and for refusals
HEADER_SECONDS = 20  # for a TLS handshake and a request's headers
CROWDED_SECONDS = 1  # for an idle connection, or a refused request's body, when others wait
UNREAD_SECONDS = 300  # a client that takes no byte for this long is disconnected
