"""Print the JSON Schema of a spec file. `python -m handrail.spec` gives `schema.json`."""

import json

from handrail.models import Json
from handrail.spec.schema import SpecFile


def json_schema() -> Json:
    schema = SpecFile.model_json_schema()
    schema["properties"]["$schema"] = {"type": "string"}
    task = schema["$defs"]["TaskSpec"]
    task["anyOf"] = [{"required": task.pop("required")}, {"required": ["each"]}]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
