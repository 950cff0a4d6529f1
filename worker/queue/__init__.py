"""All that touches Redis: the keys, the scripts, outages and the fleet."""
