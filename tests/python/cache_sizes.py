"""Cache budgets in state slots and pages, whose sizes depend on the instruction set."""

from sluice.locate import plan_model


def cache_memory(model, options, slots, pages):
    plan = plan_model(model, options)
    limits, memory = plan["limits"], plan["memory"]
    working_slots = limits["max_num_seqs"] * (1 + plan["speculation"]["num_speculative_tokens"])
    slot_bytes = memory["state_bytes"] // (working_slots + limits["state_snapshots"])
    return str(slots * slot_bytes + pages * (memory["kv_cache_bytes"] // limits["kv_pages"]))
