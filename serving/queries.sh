#!/bin/sh
# Sends each example query to the demo model, on TensorFlow Serving or `keyed-estimator serve`.
#
#     serving/queries.sh [http://127.0.0.1:8501/v1/models/demo]
set -eu

url=${1:-http://127.0.0.1:8501/v1/models/demo}

ask() {
    echo "\$ curl $*" >&2
    curl --silent --show-error --fail-with-body --max-time 30 "$@"
    echo
}

ask "$url"
ask "$url/metadata"
for query in "$(dirname "$0")"/queries/*.json; do
    ask --data "@$query" "$url:predict"
done
