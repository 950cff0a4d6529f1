"""`bucketline schema`."""

import json

from bucketline.jobs import JOBS
from bucketline.results import result_type


def schema() -> None:
    """Print the JSON Schema of each task's arguments and result."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schemas = {
        name: {
            "arguments": dialect | job.model_json_schema(),
            "result": dialect | result_type(name).json_schema(),
        }
        for name, job in JOBS.items()
    }
    print(json.dumps(schemas, indent=2))
