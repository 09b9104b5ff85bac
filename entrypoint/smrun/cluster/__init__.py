"""The hosts' conversation: join, agree, heartbeat, verdict."""
