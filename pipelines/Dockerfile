# A worker image for Dataflow, Flink and Spark. Build it from the repository's root:
#
#     docker build --file pipelines/Dockerfile --tag REGISTRY/keyed-estimator .
#
# Python's and Beam's versions must be those of the process that starts the job.
FROM apache/beam_python3.11_sdk:2.78.0

COPY setup.py pyproject.toml README.md LICENSE constraints/current.txt /tmp/source/
COPY keyed_estimator /tmp/source/keyed_estimator
RUN pip install --no-cache-dir --constraint /tmp/source/current.txt /tmp/source \
    && rm -rf /tmp/source
