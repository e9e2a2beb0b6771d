"""The `streamsvm export` command, which converts a checkpoint to ONNX or to LIBSVM's format."""

from typing import Any

import click

from streamsvm.cli.options import check_output_path, json_option
from streamsvm.cli.output import print_result
from streamsvm.io.read.schema import Schema


@click.command("export")
@click.argument("checkpoint")
@click.argument("file")
@click.option("--number-labels", is_flag=True, help="Number the classes from 0, in sorted order.")
@json_option
def command(checkpoint: str, file: str, number_labels: bool, as_json: bool) -> None:
    """Write a saved model in ONNX or LIBSVM's format.

    A FILE that ends with .onnx selects ONNX. In LIBSVM's format, if the model standardizes, its
    scaling is written to FILE.range, for svm-scale -r.
    """
    from streamsvm.io.export import RANGE_SUFFIX, OnnxExportResult, export, is_onnx_path
    from streamsvm.streaming.saved_model import read_saved_model

    check_output_path("FILE", file, [checkpoint])
    if not is_onnx_path(file):
        check_output_path("the range file", file + RANGE_SUFFIX, [checkpoint])
    model, schema_state, _ = read_saved_model(checkpoint)
    feature_names = Schema.from_state(schema_state).feature_names if schema_state else []
    exported = export(model, file, features=feature_names or None, number_labels=number_labels)
    if isinstance(exported, OnnxExportResult):
        classes = {"classes": exported.classes} if exported.classes else {}
        print_result({"model_file": file, "inputs": exported.inputs, **classes}, as_json)
        return
    result: dict[str, Any] = {"model_file": file, "range_file": exported.range_file}
    for key, numbers in (("features", exported.features), ("labels", exported.labels)):
        if any(str(name) != str(number) for name, number in numbers.items()):
            result[key] = numbers
    print_result(result, as_json)
