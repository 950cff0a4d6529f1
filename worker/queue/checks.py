"""Redis settings under which jobs can be lost."""

import redis


def redis_risks(client: redis.Redis) -> list[str]:
    """Read from INFO, which hosted servers allow even where they forbid CONFIG."""
    try:
        info = client.info()
    except redis.ResponseError:
        return ["INFO is refused, so eviction and persistence could not be checked"]
    risks = []
    if tuple(map(int, str(info.get("redis_version", "7.0")).split(".")[:2])) < (6, 2):
        risks.append("Redis is older than 6.2, so idle nodes poll it and answer late")
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        lost = "queued jobs" if policy.startswith("allkeys") else "results"
        risks.append(f"maxmemory-policy is {policy}: a full Redis deletes {lost}; set noeviction")
    if not info.get("aof_enabled"):
        risks.append("appendonly is no: a Redis crash loses recent jobs and results; set yes")
    return risks
