"""The public surface of whichever pserver is importable, as one fact a line.

A later release may add lines, and must keep every line of an earlier one.
"""

import argparse
import dataclasses
import dis
import importlib
import inspect

from google.protobuf import descriptor_pb2

MODULES = [
    "pserver",
    "pserver.spark",
    "pserver_optimizers",
    "trainer_client",
    "trainer_client.jax",
    "trainer_client.torch",
]
# Pickles and `except` clauses name these by their modules.
BY_MODULE = [
    "pserver_proto.channels.TLS",
    "trainer_client.params.Params",
    "trainer_client.rows.Rows",
    "trainer_client.torch.embeddings.Embedding",
    "trainer_client.torch.embeddings.EmbeddingBag",
    "trainer_client.torch.handle.Handle",
]
PROTOS = ["lane", "model", "optimizer", "service", "status"]
SPECIAL_METHODS = ("__init__", "__enter__", "__exit__")


def facts():
    return sorted({*python_facts(), *flag_facts(), *proto_facts()})


def python_facts():
    paths = [f"{m}.{name}" for m in MODULES for name in importlib.import_module(m).__all__]
    errors = vars(importlib.import_module("pserver_proto.errors"))
    paths += [f"pserver_proto.errors.{name}" for name in errors if name.endswith("Error")]
    for path in paths + BY_MODULE:
        module, _, name = path.rpartition(".")
        value = getattr(importlib.import_module(module), name)
        yield from (class_facts if inspect.isclass(value) else function_facts)(path, value)


def is_ours(kind):
    return kind.__module__.startswith(("pserver", "trainer_client"))


def is_foreign(kind):
    return not is_ours(kind) and kind is not object


def class_facts(path, kind):
    for base in filter(is_ours, kind.__mro__):
        yield from (f"{path} is a {b.__name__}" for b in base.__bases__ if is_foreign(b))
        for name in vars(base):
            if not name.startswith("_") or name in SPECIAL_METHODS:
                member = getattr(kind, name)
                yield f"{path}.{name}"
                if inspect.isfunction(member):
                    yield from function_facts(f"{path}.{name}", member)
                elif name == "code":
                    yield f"{path}.code = {member}"
        if inspect.isfunction(initialiser := vars(base).get("__init__")):
            for step in dis.get_instructions(initialiser):
                if step.opname == "STORE_ATTR" and not step.argval.startswith("_"):
                    yield f"{path}.{step.argval}"
    if hasattr(kind, "_fields"):
        yield from function_facts(path, kind)


def function_facts(path, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    single = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{path} requires ({', '.join(p.name for p in single if p.default is p.empty)})"
    for position, p in enumerate(parameters):
        if p not in single:
            yield f"{path} takes any {p.kind.description} argument"
            continue
        if p.kind != p.KEYWORD_ONLY:
            yield f"{path} takes {p.name} at position {position}"
        if p.kind != p.POSITIONAL_ONLY:
            yield f"{path} takes {p.name} by keyword"
        if p.default is not p.empty:
            yield f"{path} has {p.name}={p.default!r}"


def flag_facts():
    from pserver import cli, daemon

    actions = cli._parser()._actions
    (commands,) = (a for a in actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        yield f"pserver {command} requires {[a.dest for a in parser._actions if a.required]}"
        for position, action in enumerate(a for a in parser._actions if not a.option_strings):
            yield f"pserver {command} argument {position}: {action.dest}, nargs={action.nargs}"
        for action in parser._actions:
            for flag in action.option_strings:
                yield f"pserver {command} {flag}: nargs={action.nargs}, default={action.default}"
    for setting in dataclasses.fields(daemon.Settings):
        yield f"PSERVER_{setting.name.upper()} defaults to {setting.default}"


def proto_facts():
    for name in PROTOS:
        module = importlib.import_module(f"pserver_proto.{name}_pb2")
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        yield from scope_facts(f"{name}_pb2 {file.package}", file.message_type, file.enum_type)
        for service in file.service:
            for method in service.method:
                yield f"rpc {file.package}.{service.name} {' '.join(str(method).split())}"


def scope_facts(scope, messages, enums):
    for enum in enums:
        yield from (f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        path = f"{scope}.{message.name}"
        yield path
        yield from scope_facts(path, message.nested_type, message.enum_type)
        for field in message.field:
            oneof = field.HasField("oneof_index") and message.oneof_decl[field.oneof_index].name
            kind = field.type_name or field.Type.Name(field.type)
            label = field.Label.Name(field.label)
            yield f"{path}.{field.name} = {field.number}: {label} {kind}, oneof {oneof}"


if __name__ == "__main__":
    print(*facts(), sep="\n")
