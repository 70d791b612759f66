"""Imports the protocol's SDK, whose hundreds of models take most of the start."""

import importlib

import pydantic


def skip_descriptions(model: type[pydantic.BaseModel], /, **_: object) -> None:
    """They would be parsed out of each model's source, and serve only for a JSON schema."""
    model.model_config["use_attribute_docstrings"] = False


def load_sdk() -> None:
    """Each model is built when first used."""
    base = pydantic.BaseModel
    changes = {
        "model_config": base.model_config | {"defer_build": True},
        "__pydantic_init_subclass__": classmethod(skip_descriptions),
    }
    usual = {name: vars(base)[name] for name in changes}
    try:
        for name, value in changes.items():
            setattr(base, name, value)
        importlib.import_module("acp")
    finally:
        for name, value in usual.items():
            setattr(base, name, value)
