"""Translates TensorFlow's errors into ours, and tells those that a row can cause from the rest."""

import re

import tensorflow as tf
from tensorflow.core.lib.core import error_codes_pb2

from keyed_estimator.core.errors import GraphError, ModelError

_NOISE = re.compile(
    r"""
      Graph\ execution\ error:
    | Detected\ at\ node\ .*\n (?: (?:[ \t].*|<stack\ traces\ unavailable>|Node:\ .*)? \n )*
    | \d+\ root\ error\(s\)\ found\.\s+\(0\)\ [A-Za-z_ ]+:
    | \{\{function_node\ [^}]*\}\}
    | (?s: (?:\s\[\[(?:\{\{|node\ )|\[Op:|Original\ stack\ trace|Registered\ devices:) .* )
    """,
    re.VERBOSE,
)
_LONGEST_MESSAGE = 500

# Messages of errors that no row can cause, and the advice for each.
_MODEL_FAULTS = {
    "Could not find variable|uninitialized|not initialized|Container .* does not exist": (
        "The export does not restore all of its state. Export it again, with every variable and "
        "table tracked; for Keras 3, use model.export()."
    ),
    "Op type not registered|No op named": (
        "Install the library that defines the op, and import it before the model is loaded."
    ),
    "No OpKernel was registered|No registered '.*' OpKernel|only supports? (the )?NHWC": (
        "The model needs a device or a build of TensorFlow that this process lacks. "
        "Export it for this kind of machine."
    ),
    "callback .*pyfunc.* is not found": (
        "The model calls Python code through tf.py_function, which an export does not hold. "
        "Write that step with TensorFlow ops."
    ),
}


def short_message(error: BaseException) -> str:
    """Returns an error's message on one line, without TensorFlow's stack and node names."""
    text = error.message if isinstance(error, tf.errors.OpError) else str(error)
    text = " ".join(_NOISE.sub("", text).split()) or type(error).__name__
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}..."


def run_error(error: tf.errors.OpError, export_dir: str) -> ModelError:
    """Returns a `GraphError` if a row may be the cause, and otherwise a plain `ModelError`."""
    if _advice(error):
        return model_error(error, f"Cannot run {export_dir}")
    return GraphError(short_message(error), error_codes_pb2.Code.Name(int(error.error_code)))


def model_error(error: BaseException, problem: str) -> ModelError:
    """Returns an error that says what failed, why, and what to do."""
    advice = _advice(error) or "Check that the whole export was copied, variables and assets too."
    return ModelError(f"{problem}: {short_message(error).rstrip('.')}. {advice}")


def _advice(error: BaseException) -> str | None:
    message = short_message(error)
    return next((fix for fault, fix in _MODEL_FAULTS.items() if re.search(fault, message)), None)
