# Scores a Parquet file in Beam YAML, and sets bad rows aside. It needs apache-beam[yaml].
#
#   python -m apache_beam.yaml.main --yaml_pipeline_file=pipelines/score.yaml --runner=FnApiRunner \
#       --jinja_variables='{"model": "MODEL", "input": "rows.parquet", "output": "scores"}'

providers:
  - type: python
    config: {}
    transforms:
      PredictWithKeys: keyed_estimator.beam.yaml.PredictWithKeys

pipeline:
  transforms:
    - type: ReadFromParquet
      config:
        path: "{{ input }}"

    - type: PredictWithKeys
      input: ReadFromParquet
      config:
        model: "{{ model }}"
        keys: id
        error_handling:
          output: errors

    - type: WriteToParquet
      name: WritePredictions
      input: PredictWithKeys
      config:
        path: "{{ output }}/predictions"

    - type: WriteToParquet
      name: WriteErrors
      input: PredictWithKeys.errors
      config:
        path: "{{ output }}/errors"
