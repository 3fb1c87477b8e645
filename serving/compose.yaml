# TensorFlow Serving, with the model that `make demo` exports:
#
#     docker compose -f serving/compose.yaml up
#     serving/queries.sh
#
# MODEL_DIR names another folder of numbered versions.
services:
  serving:
    # Keep this at least as new as the TensorFlow that exported the model.
    image: tensorflow/serving:${SERVING_VERSION:-2.15.1}
    command:
      - --model_config_file=/config/models.config
      - --model_config_file_poll_wait_seconds=60
      - --enable_batching=true
      - --batching_parameters_file=/config/batching.config
      - --monitoring_config_file=/config/monitoring.config
    # The server has no authentication, so only this machine may reach it.
    ports:
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
    volumes:
      - type: bind
        source: .
        target: /config
        read_only: true
      - type: bind
        source: ${MODEL_DIR:-../keyed-estimator-demo/model}
        target: /models/demo
        read_only: true
        bind:
          create_host_path: false  # Or Docker would make a missing folder, owned by root.
    restart: unless-stopped
