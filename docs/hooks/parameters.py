"""A Griffe extension that makes the API page list every parameter of each estimator."""

import griffe

import streamsvm.sklearn


class AllParameters(griffe.Extension):
    """Replaces an estimator's source docstring with its run-time one, which has the inherited parameters."""

    def on_class_instance(self, *, cls: griffe.Class, **kwargs: object) -> None:
        for prefix, package in (("streamsvm.models.", streamsvm), ("streamsvm.sklearn.", streamsvm.sklearn)):
            if cls.docstring and cls.path.startswith(prefix) and cls.name in package.__all__:
                cls.docstring.value = griffe.Docstring(getattr(package, cls.name).__doc__).value
