"""Every line of interface.txt is promised for good. After adding a name, run this module with `python -m`."""

import importlib
import inspect
import re
from pathlib import Path

import typer

import ninjaless
from ninjaless.cli import app

PROMISED = Path(__file__).with_name("interface.txt")
SOURCE = Path(ninjaless.__file__).parent
INTERNAL = ("level", "on", "multiply", "rank")  # members that the package's own modules share


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def members(name, value):
    if inspect.isfunction(value):
        yield name + signature(value)
    elif not inspect.isclass(value) or issubclass(value, Exception):
        yield name
    else:
        yield name + ("(as in torch.nn)" if value.__init__.__module__.startswith("torch.") else signature(value))
        for member, attribute in sorted(vars(value).items()):
            if not member.startswith("_") and member not in INTERNAL:
                yield f"{name}.{member}" + (signature(attribute) if inspect.isfunction(attribute) else "")


def interface():
    for file in sorted(SOURCE.rglob("*.py"), key=Path.as_posix):
        if re.search(r"^__all__", file.read_text("utf-8"), re.M):
            parts = file.relative_to(SOURCE.parent).with_suffix("").parts
            module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
            for name in module.__all__:
                yield from members(f"{module.__name__}.{name}", getattr(module, name))
    program = typer.main.get_command(app)
    yield " ".join(["ninjaless", *(spelling for each in program.params for spelling in each.opts)])
    for name, command in program.commands.items():
        yield " ".join(["ninjaless", name, *(spelling for each in command.params for spelling in each.opts)])


def test_the_public_interface_is_the_promised_one():
    assert list(interface()) == PROMISED.read_text("utf-8").splitlines()


if __name__ == "__main__":
    PROMISED.write_text("\n".join(interface()) + "\n", encoding="utf-8")
