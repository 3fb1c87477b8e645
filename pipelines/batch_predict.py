"""Scores files under their keys, on any Beam runner.

    python pipelines/batch_predict.py --model MODEL --input 'rows/*.csv' --output out --key id

Other flags go to Beam, as in `--runner=DataflowRunner --project=...`. Copy this file to start a
job of your own; `keyed-estimator predict` is the same job with every option.
"""

import argparse
import sys

from keyed_estimator import KeyedEstimatorError, batch_predict


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", required=True)
    parser.add_argument("--input", required=True, nargs="+")
    parser.add_argument("--output", required=True)
    parser.add_argument("--key", nargs="+", help="default: the keys of the model's signature")
    parser.add_argument("--max-errors", default="0")
    parser.add_argument("--resume", action="store_true")
    args, beam_options = parser.parse_known_args(argv)
    try:
        result = batch_predict(
            args.model,
            args.input,
            args.output,
            keys=args.key,
            max_errors=args.max_errors,
            resume=args.resume,
            beam_options=beam_options,
        )
    except KeyedEstimatorError as error:
        sys.exit(f"error: {error}")
    print(f"{result.rows_predicted} of {result.rows_in} rows predicted, in {result.output}")


if __name__ == "__main__":
    main()
