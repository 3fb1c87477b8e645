"""Plain calls to a server, made without the package's own client."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import tensorflow as tf
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

# How long to wait for something that is bound to happen, so that a fault cannot hang the suite.
PATIENCE = 60

http = httpx.Client(trust_env=False, timeout=PATIENCE)
in_background = ThreadPoolExecutor(16).submit


def until(condition):
    """Waits for a change that only a look from outside can show."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def model_config(paths, extra=""):
    entries = "".join(
        f'config {{ name: "{name}" base_path: "{path}" model_platform: "tensorflow" {extra} }}\n'
        for name, path in paths.items()
    )
    return f"model_config_list {{\n{entries}}}\n"


def url_of(server, protocol):
    return server.rest_url() if protocol == "rest" else server.grpc_url()


def predict_request(model, signature="", **inputs):
    request = PredictRequest(model_spec={"name": model, "signature_name": signature})
    for name, value in inputs.items():
        request.inputs[name].CopyFrom(tf.make_tensor_proto(value))
    return request


def score(server, protocol="rest", /, **rows):
    """Sends `key=x` rows to the model `m`. Gives `(key, y)` pairs, or the code of the failure."""
    if protocol == "rest":
        instances = [{"id": key, "x": x} for key, x in rows.items()]
        reply = http.post(f"{server.rest_url()}:predict", json={"instances": instances})
        if reply.status_code != 200:
            return reply.status_code
        return [(row["id"], row["y"]) for row in reply.json()["predictions"]]
    request = predict_request(
        "m", id=list(rows), x=tf.constant([*rows.values()], tf.float32).numpy()
    )
    with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
        try:
            outputs = PredictionServiceStub(channel).Predict(request, timeout=PATIENCE).outputs
        except grpc.RpcError as error:
            return error.code().name
    keys = [key.decode() for key in outputs["id"].string_val]
    return list(zip(keys, tf.make_ndarray(outputs["y"]).tolist(), strict=True))


def states(server):
    """Each version's state, as REST tells it."""
    listed = http.get(server.rest_url()).json()["model_version_status"]
    return {int(entry["version"]): entry["state"] for entry in listed}
