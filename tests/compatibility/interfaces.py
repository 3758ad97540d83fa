"""Describe the product's external interfaces as sets of lines, one line per name.

`release_1/generate.py` stores the release's sets, and `test_interfaces.py` requires that today's
sets contain them. A line that ends in `required` is an obligation of the caller, so for those the
test requires the reverse.
"""

import inspect
import json
import re
from annotationlib import Format
from enum import EnumType
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path

import typer.main
from Crypto.Hash import keccak
from prometheus_client.parser import text_string_to_metric_families

import fedledger
from tests.compatibility.services import send_request, wait_until

SOURCE_ROOT = Path(fedledger.__file__).parents[2]


def describe_running_services(processes):
    """Describe the interfaces that only a running hub and node show, by snapshot name."""
    client = processes.create_client("north")
    inputs = processes.directory / "inputs"

    # The decision and drift metrics have labelled samples only after recent payments. The model
    # `fraud` holds back too few reference rows for a drift, while `private` is compared with all.
    client.serving.pin("private", 1)
    client.scoring.score(json.loads((inputs / "payments.json").read_text()), "private")
    wait_until(lambda: "score_drift{" in client.monitoring.metrics(), "the drift metrics")
    return {
        "node_openapi": set(describe_openapi(processes.urls["north"])),
        "hub_openapi": set(describe_openapi(processes.urls["hub"])),
        "operation_labels": set(describe_operation_labels(client, processes.urls["north"])),
        "metrics": set(describe_metrics(client)),
        "aggregations": set(describe_aggregations(client, (inputs / "task.toml").read_text())),
    }


def describe_openapi(url):
    """Describe the operations and components of the service at `url`."""
    document = send_request("GET", f"{url}/openapi.json").json()
    for method, path, operation in _list_operations(document):
        prefix = f"{method} {path}"
        yield prefix
        yield f"{prefix} id {operation['operationId']}"
        for parameter in operation.get("parameters", ()):
            line = f"{prefix} {parameter['in']} {parameter['name']}"
            yield from _describe_input(line, parameter.get("required"))
        for name in _find_references(operation.get("requestBody")):
            yield f"{prefix} body {name}"
        for status, response in operation["responses"].items():
            for name in _find_references(response) if status.startswith("2") else ():
                yield f"{prefix} response {status} {name}"

    bodies = [operation.get("requestBody") for *_, operation in _list_operations(document)]
    request_components = _find_references(bodies)
    for name, schema in document["components"]["schemas"].items():
        yield f"component {name}"
        yield from (f"component {name} value {value}" for value in _find_enum_values(schema))
        for key, definition in schema.get("properties", {}).items():
            line = f"component {name} property {key}"
            is_required = name in request_components and key in schema.get("required", ())
            yield from _describe_input(line, is_required)
            yield from (f"{line} value {value}" for value in _find_enum_values(definition))


def describe_commands():
    """Describe every command's positional arguments, options and environment variables."""
    (script,) = entry_points(group="console_scripts", name="fedledger")
    application = inspect.getmodule(script.load()).app
    return _describe_command("fedledger", typer.main.get_command(application))


def describe_metrics(client):
    """Describe the Prometheus metrics, samples and label names of the node behind `client`."""
    for family in text_string_to_metric_families(client.monitoring.metrics()):
        if family.name.startswith("fedledger_"):
            yield f"{family.name} type {family.type}"
            for sample in family.samples:
                yield f"{family.name} sample {sample.name}"
                yield from (f"{family.name} label {label}" for label in sample.labels)


def describe_operation_labels(client, url):
    """Call each route of the node at `url` without a token, and report its `operation` label."""
    document = send_request("GET", f"{url}/openapi.json").json()
    routes = [(method, path) for method, path, _ in _list_operations(document)]
    for method, path in [*routes, ("GET", "/")]:
        before = _count_requests(client)
        response = send_request(method, url + re.sub(r"\{\w+\}", "1", path))
        find_labels = partial(_find_new_labels, client, before, response.status)
        (label,) = wait_until(find_labels, f"the metric of {method} {path}")
        yield f"{method} {path} {label}"


def describe_statement_types():
    """Describe each EIP-712 statement type by its index, type hash and type string.

    `Statements.sol` is generated from the Python declarations and lists the types by index.
    """
    source = (SOURCE_ROOT / "contracts" / "Statements.sol").read_text()
    type_strings = dict.fromkeys(re.findall(r'"(\w+\(address signer,[^"]*\))"', source))
    for index, type_string in enumerate(type_strings):
        yield f"{index:02} {_compute_keccak(type_string)} {type_string}"


def describe_abi():
    """Describe the functions, errors and events of the shipped contract by their selectors."""
    # Release 1, which generates the snapshot, has the file in another package.
    (artifact,) = [
        *SOURCE_ROOT.glob("registry/*/ledger/contract.json"),
        *SOURCE_ROOT.glob("deploy/*/contracts/ledger.json"),
    ]
    for entry in json.loads(artifact.read_text())["abi"]:
        signature = f"{entry.get('name', '')}({_format_types(entry['inputs'])})"
        digest = _compute_keccak(signature)
        match entry["type"]:
            case "function":
                yield f"function {signature} {digest[:8]} ({_format_types(entry['outputs'])})"
            case "error":
                yield f"error {signature} {digest[:8]}"
            case "event":
                indexed = ",".join(str(int(field["indexed"])) for field in entry["inputs"])
                yield f"event {signature} {digest} indexed {indexed}"
            case kind:
                yield f"{kind} {signature}"


def describe_aggregations(client, task):
    """List the aggregation names that the node offers when it rejects an unknown one."""
    request = fedledger.AgreementRequest(model="draft", task=task, aggregations=["unknown_rule"])
    try:
        client.agreements.draft(request)
    except fedledger.FedledgerError as error:
        return re.findall(r"\w+", re.search(r"\w+(?:'?, '?\w+){2,}", str(error))[0])
    raise AssertionError("The node accepted the aggregation 'unknown_rule'.")


def describe_client_api():
    """Describe the methods of `fedledger.Client` and its resources, with their parameters."""
    with fedledger.Client("http://127.0.0.1", None) as client:  # It opens no connection.
        resources = {name: value for name, value in vars(client).items() if name[0] != "_"}
        for resource_name, resource in resources.items():
            for name, method in inspect.getmembers(resource, inspect.ismethod):
                if not name.startswith("_"):
                    yield from _describe_signature(f"Client.{resource_name}.{name}", method)
    yield from _describe_signature("Client", fedledger.Client)
    yield from _describe_signature("load_model", fedledger.load_model)


def _describe_signature(prefix, function):
    yield prefix
    signature = inspect.signature(function, annotation_format=Format.STRING)
    for index, parameter in enumerate(signature.parameters.values()):
        position = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else index
        is_required = parameter.default is parameter.empty
        yield from _describe_input(f"{prefix} {position} {parameter.name}", is_required)


def _describe_command(prefix, command):
    yield prefix
    arguments = [item for item in command.params if item.param_type_name == "argument"]
    for parameter in command.params:
        if parameter in arguments:
            arity = "variadic" if parameter.nargs == -1 else "single"
            lines = [f"{prefix} argument {arguments.index(parameter)} {arity}"]
        else:
            arity = "flag" if parameter.is_flag else "multiple" if parameter.multiple else "single"
            lines = [
                f"{prefix} {name} {arity}" for name in parameter.opts + parameter.secondary_opts
            ]
        for line in lines:
            yield from _describe_input(line, parameter.required)
        if parameter.envvar:
            yield f"{lines[0]} environment {parameter.envvar}"
        if isinstance(choices := parameter.type_descriptor.annotation, EnumType):
            yield from (f"{lines[0]} choice {choice.value}" for choice in choices)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _describe_command(f"{prefix} {name}", subcommand)


def _describe_input(line, is_required):
    return [line, f"{line} required"] if is_required else [line]


def _list_operations(document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield method.upper(), path, operation


def _find_references(schema):
    return set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(schema)))


def _find_enum_values(schema):
    for variant in [schema, *schema.get("anyOf", ())]:
        yield from variant.get("enum", ())


def _count_requests(client):
    return {
        (sample.labels["operation"], sample.labels["status"]): sample.value
        for family in text_string_to_metric_families(client.monitoring.metrics())
        for sample in family.samples
        if sample.name == "fedledger_request_seconds_count"
    }


def _find_new_labels(client, before, status_code):
    """Return the labels of the requests with `status_code` since `before`, except the scrapes."""
    return {
        label
        for (label, status), count in _count_requests(client).items()
        if status == str(status_code)
        and count > before.get((label, status), 0)
        and (label, status) != ("metrics", "200")
    }


def _format_types(parameters):
    return ",".join(
        parameter["type"].replace("tuple", f"({_format_types(parameter.get('components', ()))})")
        for parameter in parameters
    )


def _compute_keccak(text):
    return keccak.new(digest_bits=256, data=text.encode()).hexdigest()


STATIC_INTERFACES = {
    "abi": describe_abi,
    "client_api": describe_client_api,
    "commands": describe_commands,
    "statement_types": describe_statement_types,
}
