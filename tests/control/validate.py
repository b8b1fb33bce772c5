"""Judges topologies by a JSON Schema: validate.py SCHEMA FILE...

Prints "ok" or the first mistake, one line for each FILE.
"""

import json
import sys
import tomllib

import jsonschema

with open(sys.argv[1], "rb") as file:
    schema = json.load(file)
dialect = jsonschema.validators.validator_for(schema, default=None)
dialect.check_schema(schema)

for path in sys.argv[2:]:
    with open(path, "rb") as file:
        topology = json.load(file) if path.endswith(".json") else tomllib.load(file)
    mistake = jsonschema.exceptions.best_match(dialect(schema).iter_errors(topology))
    print("ok" if mistake is None else mistake.message)
