"""Makes entries like those of PyTorch's flight recorder."""


def entry(
    number,
    name="all_reduce",
    *,
    group="0",
    backend="gloo",
    sizes=(16,),
    dtype="Float",
    retired=False,
    timeout=600,
):
    return {
        "process_group": (group, "default_pg" if group == "0" else "undefined"),
        "collective_seq_id": number,
        "p2p_seq_id": 0,
        "profiling_name": f"{backend}:{name}",
        "time_created_ns": number,
        "input_sizes": [list(sizes)],
        "input_dtypes": [dtype],
        "state": "scheduled",
        "retired": retired,
        "timeout_ms": timeout * 1000,
        "is_p2p": False,
    }
