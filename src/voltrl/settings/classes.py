"""Classes named by import path."""

import pkgutil

from voltrl.settings.checks import SetupError


def class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def import_class(path: str, base: type) -> type:
    """The subclass of `base` at an import path such as `my_module.MyClass`."""
    try:
        found = pkgutil.resolve_name(path)
    except SetupError:
        raise
    except (ImportError, AttributeError, ValueError) as error:
        raise SetupError(
            f"Cannot import {path}: {error}. Write it as module.Class, and run from a folder "
            "where that module can be imported."
        ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise SetupError(f"{path} is not a subclass of {class_path(base)}. Name one that is.")
    return found
